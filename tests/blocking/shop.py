"""A Django project in one file, for gunicorn and for `queuety work`."""

import os

import django
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict

from queuety_async import Queuety

SCHEMA = os.environ["QUEUETY_SCHEMA"]
options = conninfo_to_dict(os.environ["QUEUETY_DSN"])
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    SECRET_KEY="for a test",
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": options.pop("dbname"),
            "OPTIONS": options | {"options": f"-c search_path={SCHEMA}"},
        }
    },
)
django.setup()

from django.core.wsgi import get_wsgi_application  # noqa: E402
from django.db import close_old_connections, connection, models, transaction  # noqa: E402
from django.http import HttpResponse  # noqa: E402
from django.urls import path  # noqa: E402

app = Queuety(schema=SCHEMA)


class Order(models.Model):
    total = models.IntegerField()

    class Meta:
        app_label = "shop"


@app.job
def send_receipt(order_id: int) -> int:
    close_old_connections()
    return Order.objects.get(id=order_id).total


def checkout(request, total):
    with transaction.atomic():
        order = Order.objects.create(total=total)
        app.blocking(send_receipt.options(connection=connection).dispatch(order.id))
        app.blocking(app.workflow("ship").wait_for_signal("paid").dispatch(connection=connection))
        if total % 2:
            raise ValueError("The card was declined.")
    return HttpResponse(status=201)


def create_application():
    app.blocking(app.jobs.list())  # The app is open in gunicorn's master before it forks.
    return get_wsgi_application()


urlpatterns = [path("checkout/<int:total>", checkout)]

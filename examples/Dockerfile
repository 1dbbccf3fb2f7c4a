# The worker of docker-compose.yml. Its build context is the top of the checkout.
FROM python:3.11-slim

COPY pyproject.toml README.md /src/
COPY queuety_async /src/queuety_async
COPY sql /src/sql
RUN pip install --no-cache-dir /src && useradd --create-home worker

WORKDIR /app
COPY --chown=worker examples examples
ENV PYTHONPATH=/app PYTHONUNBUFFERED=1
USER worker

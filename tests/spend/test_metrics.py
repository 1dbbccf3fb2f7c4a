from prometheus_client import CollectorRegistry

from queuety_async import Allowance
from queuety_async.integrations.prometheus import Metrics


async def test_the_accounts_under_a_pattern_share_one_series(app, pay):
    await app.accounts.set_allowance("tenant:*", Allowance(100, per="month"))
    for arguments in [("tenant:a", 100), ("tenant:b", 50, 20), ("house", 7, 7)]:
        await pay(*arguments)
    await Metrics(app, registry := CollectorRegistry()).refresh()

    def series(account):
        names = ("account_spent", "account_unsettled", "account_fullness_ratio", "accounts_exhausted")
        return [registry.get_sample_value(f"queuety_{name}", {"account": account}) for name in names]

    assert series("tenant:*") == [120, 100, 1, 1]
    assert series("house") == [7, 0, 0, 0]

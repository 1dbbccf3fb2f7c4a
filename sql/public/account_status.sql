CREATE OR REPLACE VIEW queuety.account_status AS
SELECT known.name AS account, b."limit", b.spent, b.unsettled, b.remaining, b.resets_at, b.allowance, b.credit, b.per, b.timezone,
    b.allowance_name
FROM (
    SELECT name FROM queuety.accounts
    UNION ALL
    SELECT DISTINCT name FROM queuety.allowances AS own
    WHERE NOT is_pattern AND NOT EXISTS (SELECT FROM queuety.accounts WHERE name = own.name)
) AS known, queuety.balance_of(known.name, (SELECT queuety.stable_now())) AS b;

COMMENT ON VIEW queuety.account_status IS 'One row for each account that was ever charged or credited, or has an allowance under its own name.';
COMMENT ON COLUMN queuety.account_status.account IS 'Its name.';
COMMENT ON COLUMN queuety.account_status."limit" IS 'Its allowance and its credit together; NULL if it has no allowance. Write the name in double quotes.';
COMMENT ON COLUMN queuety.account_status.spent IS 'The sum of its charges in the present period, or of all time if there is no period.';
COMMENT ON COLUMN queuety.account_status.unsettled IS 'How much of that is not settled.';
COMMENT ON COLUMN queuety.account_status.remaining IS 'What it may still spend in the period; never below 0.';
COMMENT ON COLUMN queuety.account_status.resets_at IS 'When the period ends.';
COMMENT ON COLUMN queuety.account_status.allowance IS 'The amount of the allowance that applies to it.';
COMMENT ON COLUMN queuety.account_status.credit IS 'The credit that it was given in the period.';
COMMENT ON COLUMN queuety.account_status.per IS 'day, week or month; NULL if the allowance never resets.';
COMMENT ON COLUMN queuety.account_status.timezone IS 'The time zone whose calendar the periods follow.';
COMMENT ON COLUMN queuety.account_status.allowance_name IS 'The name or pattern under which that allowance was declared or set.';

CREATE OR REPLACE VIEW queuety.spend_ledger AS
SELECT id, at, account, amount, is_settled, labels, tags, job_id, run_id AS workflow_id, root_id FROM queuety.charges;

COMMENT ON VIEW queuety.spend_ledger IS 'One row for each charge, kept for ledger_retention. Every other figure for spend is a sum of these.';
COMMENT ON COLUMN queuety.spend_ledger.id IS 'The id of the charge.';
COMMENT ON COLUMN queuety.spend_ledger.at IS 'When it was made. A settle doesn''t change that.';
COMMENT ON COLUMN queuety.spend_ledger.account IS 'The account that it counts against; NULL if there is none.';
COMMENT ON COLUMN queuety.spend_ledger.amount IS 'What it was settled at, or else what was charged.';
COMMENT ON COLUMN queuety.spend_ledger.is_settled IS 'False if the amount is still the worst case that was charged first.';
COMMENT ON COLUMN queuety.spend_ledger.labels IS 'The labels of the charge, an object of strings; NULL if it has none.';
COMMENT ON COLUMN queuety.spend_ledger.tags IS 'The tags of the work that made it; NULL if that had none.';
COMMENT ON COLUMN queuety.spend_ledger.job_id IS 'The job, step or action that made it. That may have been purged since.';
COMMENT ON COLUMN queuety.spend_ledger.workflow_id IS 'The run or machine that it counts against. For a plain job, that is the one that dispatched it.';
COMMENT ON COLUMN queuety.spend_ledger.root_id IS 'The top of that run''s tree.';

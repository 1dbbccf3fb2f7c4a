CREATE OR REPLACE VIEW queuety.budget_usage AS
SELECT * FROM queuety.survey_budgets(queuety.survey_keys());

COMMENT ON VIEW queuety.budget_usage IS 'One row for each queue, group or handler that has a limit of its own or is in use, and one for each pattern.';
COMMENT ON COLUMN queuety.budget_usage.kind IS 'queue, group or handler.';
COMMENT ON COLUMN queuety.budget_usage.name IS 'Its name. A pattern ends in a star.';
COMMENT ON COLUMN queuety.budget_usage.is_pattern IS 'Whether it is a pattern. Each name that matches has its own use, so that of the pattern is 0.';
COMMENT ON COLUMN queuety.budget_usage.budget IS 'The cost budget in force, its own or a pattern''s.';
COMMENT ON COLUMN queuety.budget_usage.active_units IS 'The cost of its running jobs; 0 for a handler.';
COMMENT ON COLUMN queuety.budget_usage.reserved_units IS 'The cost units held free for waiting jobs.';
COMMENT ON COLUMN queuety.budget_usage.active_jobs IS 'Its running jobs; 0 for a handler.';
COMMENT ON COLUMN queuety.budget_usage.concurrency_limit IS 'The highest concurrency limit among a group''s running jobs.';
COMMENT ON COLUMN queuety.budget_usage.rate IS 'The units that may start in any window. Of several rates, this is the one with the largest share used.';
COMMENT ON COLUMN queuety.budget_usage.rate_per IS 'The length of that window, in seconds.';
COMMENT ON COLUMN queuety.budget_usage.rate_used IS 'The units started in the window that ends now.';
COMMENT ON COLUMN queuety.budget_usage.rate_reserved IS 'The rate units held free for waiting jobs.';
COMMENT ON COLUMN queuety.budget_usage.reserved_for IS 'The ids of the jobs that hold reservations.';
COMMENT ON COLUMN queuety.budget_usage.is_paused IS 'Whether it is paused, by its name or by a pattern.';
COMMENT ON COLUMN queuety.budget_usage.paused_until IS 'When the pause ends by itself; NULL if it lasts until resumed.';
COMMENT ON COLUMN queuety.budget_usage.declared_budget IS 'The budget that an app declared under this very name.';
COMMENT ON COLUMN queuety.budget_usage.live_budget IS 'The budget that was set under this very name, which wins over the declared one.';
COMMENT ON COLUMN queuety.budget_usage.declared_rate IS 'The units of the rate that an app declared under this very name.';
COMMENT ON COLUMN queuety.budget_usage.live_rate IS 'The units of the rate that was set under this very name.';
COMMENT ON COLUMN queuety.budget_usage.rates IS 'Each rate in force, as a JSON list of objects with units, per and used.';

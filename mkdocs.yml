site_name: Queuety
theme: readthedocs
markdown_extensions: [tables]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tutorial.md
  - migrating.md
  - Jobs: [jobs.md, handlers.md, schedules.md, how-to/order.md, how-to/debounce.md, how-to/batch.md, how-to/nightly.md, how-to/cpu.md, how-to/sync.md]
  - Workflows: [durable.md, runs.md, choosing.md, workflows.md, machines.md, how-to/refund.md, how-to/review.md, how-to/chat.md]
  - Agents: [how-to/tool-loop.md, model-clients.md, how-to/pydantic-ai.md, how-to/frameworks.md]
  - Limits and billing: [budgets.md, admission.md, permits.md, spend.md, how-to/invoice.md, how-to/erase.md]
  - Running it: [testing.md, deployment.md, workers.md, dashboard.md, integrations.md, scaling.md, upgrades.md]
  - Reference:
      - guarantees.md
      - reference/api.md
      - reference/commands.md
      - reference/views.md
      - reference/limits.md
      - reference/workflows.md
      - reference/retention.md
      - reference/postgresql.md
      - performance.md
  - architecture.md

site_name: Queuety
theme: readthedocs
markdown_extensions: [tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_signature_annotations: true
            show_if_no_docstring: true
            members_order: source
            heading_level: 3
            filters: ["!^_"]
            docstring_options: { warnings: false }
nav:
  - index.md
  - tutorial.md
  - budgets.md
  - spend.md
  - permits.md
  - Writing work: [jobs.md, choosing.md, durable.md, workflows.md, machines.md, schedules.md, handlers.md, testing.md]
  - Models and agents: [model-clients.md, how-to/tool-loop.md, how-to/pydantic-ai.md, how-to/frameworks.md, how-to/invoice.md]
  - How to: [how-to/refund.md, how-to/review.md, how-to/chat.md, how-to/nightly.md, how-to/order.md, how-to/debounce.md, how-to/batch.md, how-to/sync.md, how-to/cpu.md, how-to/erase.md, migrating.md]
  - Running it: [workers.md, admission.md, deployment.md, upgrades.md, dashboard.md, integrations.md, scaling.md]
  - Reference: [guarantees.md, reference/api.md, reference/commands.md, reference/views.md, performance.md]
  - architecture.md

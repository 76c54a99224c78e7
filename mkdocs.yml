site_name: Hedgerow
site_dir: build/site
theme: mkdocs
plugins: [search]
hooks: [docs/hooks.py]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - docs/tutorial.md
  - docs/audit.md
  - Clients:
      - docs/instrument.md
      - docs/http.md
      - docs/grpc.md
      - docs/vendors.md
  - Servers:
      - docs/servers.md
      - docs/jobs.md
      - docs/idempotency.md
      - docs/shedding.md
      - docs/databases.md
  - Rules:
      - docs/deadlines.md
      - docs/policies.md
      - docs/safe-writes.md
      - docs/waiting.md
      - docs/replicas.md
      - docs/overload.md
  - Running it:
      - docs/config.md
      - docs/telemetry.md
      - docs/backends.md
      - docs/on-call.md
      - docs/testing.md
      - docs/migrating.md
  - Reference:
      - docs/reference.md
      - docs/wire.md
      - docs/limits.md
      - docs/benchmarks.md
      - CHANGELOG.md
  - The code:
      - examples/README.md
      - CONTRIBUTING.md
      - docs/adapters.md

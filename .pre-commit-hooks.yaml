- id: hedgerow-audit
  name: hedgerow audit
  description: Find missing timeouts and faulty retries.
  entry: hedgerow audit
  language: python
  types: [python]

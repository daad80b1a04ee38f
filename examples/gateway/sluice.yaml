# From the root of the repository:
#
#   go run ./cmd/scriptctl serve --config examples/gateway/sluice.yaml --embedded
#   curl -i localhost:8080/auth/api/items      # the fourth request in a row gets status 429
#
# nginx.conf, Caddyfile and traefik.yaml in this directory ask /auth about each request.
# With --upstream URL, the same file configures the reverse proxy. See docs/gateway.md.
trusted_proxies: [127.0.0.1, "::1"]
routes:
  - match: POST /login
    limits:
      - name: login
        rule: sliding log 5/15m
        by: address
        ban: {threshold: 20, period: 15m, duration: 1h, max_duration: 24h}
    on_failure: closed
  - match: /api/
    limits:
      # A client can invent API keys, so its address has a limit too.
      - {name: api, rule: 6/min burst 3, by: header X-Api-Key}
      - {name: api-address, rule: 600/min, by: address}
  - match: /api/health # the most specific route applies, and this one has no limits

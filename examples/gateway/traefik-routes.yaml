# The dynamic configuration that traefik.yaml loads.
http:
  middlewares:
    sluice:
      forwardAuth:
        address: http://127.0.0.1:8080/auth
        # If this were true, a client could choose its own X-Forwarded-Uri or address.
        trustForwardHeader: false
        maxResponseBodySize: 4096
  routers:
    site:
      rule: PathPrefix(`/`)
      middlewares: [sluice]
      service: site
  services:
    site:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000

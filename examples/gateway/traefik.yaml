# Traefik on port 8000, in front of a site on port 3000, asking Sluice on port 8080.
#
#   cd examples/gateway && traefik --configFile traefik.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false
entryPoints:
  web:
    address: 127.0.0.1:8000
providers:
  file:
    filename: traefik-routes.yaml

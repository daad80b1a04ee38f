FROM --platform=$BUILDPLATFORM golang:1.27-alpine AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -ldflags='-s -w' -o /out/scriptctl ./cmd/scriptctl
# Deployments of envoyproxy/ratelimit, including Envoy Gateway's, run /bin/ratelimit as the container's command.
RUN printf '#!/bin/sh\nexec /bin/scriptctl serve "$@"\n' >/out/ratelimit && chmod 755 /out/ratelimit

FROM alpine:3
COPY --from=build /out/ /bin/
ENV HOST=0.0.0.0 GRPC_HOST=0.0.0.0
EXPOSE 8080 8081
USER 65534:65534
ENTRYPOINT ["/bin/scriptctl"]
CMD ["serve"]

module github.com/sluice/sluice/contrib/echo

go 1.27.0

require (
	github.com/labstack/echo/v5 v5.5.0
	github.com/redis/go-redis/v9 v9.24.1
	github.com/sluice/sluice v0.2.0
)

require (
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	golang.org/x/mod v0.44.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/time v0.16.0 // indirect
)

replace github.com/sluice/sluice => ../..

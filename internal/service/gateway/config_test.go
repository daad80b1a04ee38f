package gateway

import (
	"net/url"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/testredis"
)

func TestConfigErrorsNameFileAndLine(t *testing.T) {
	t.Parallel()
	const route, limit = "routes:\n- match: /a\n  ", "routes:\n- match: /a\n  limits:\n  - {name: a, "
	const room = route + "room: {name: a, capacity: 1, secret_file: room.key"
	server := testredis.Start(t)
	for _, c := range []struct {
		hasUpstream      bool
		config, expected string
	}{
		{false, limit + "rule: 1/s, count_failures: true}", ":4: count_failures needs --upstream"},
		{false, limit + "rule: in flight 4}", ":4: an in-flight rule needs --upstream"},
		{false, room + "}", ":3: room needs --upstream"},
		{false, route + "idempotency: {name: a, by: everyone}", ":3: idempotency needs --upstream"},
		{false, route + "double_click: {name: a, by: everyone}", ":3: double_click needs --upstream"},
		{false, "rewrite_host: true\nroutes: []", ":1: rewrite_host needs --upstream"},
		{true, limit + "rule: 1/s, count_failures: true}", "set the route's on_failure"},
		{true, limit + "rule: 5/day in UTC}", "set the route's on_failure"},
		{true, limit + "rule: 1/fortnight}", ":4: "},
		{true, limit + "rul: 1/s}", `:4: unknown key "rul"`},
		{true, limit + "by: address}", ":4: a limit needs a name and a rule"},
		{true, limit + "rule: 1/s, by: ip}", ":4: by must be address, route, visitor, everyone, header NAME or cookie NAME"},
		{true, limit + "rule: 1/s, by: header}", ":4: by must be"},
		{true, limit + "rule: 1/s, by: visitor}", ":4: by: visitor applies only"},
		{true, limit + "rule: 1/s, cost: 2}", ":4: cost 2 exceeds"},
		{true, limit + "rule: 1/s, ban: {threshold: 1, period: 1m}}", ":4: "},
		{true, route + "on_failure: maybe", ":3: on_failure must be"},
		{true, route + "idempotency: {name: a}", ":3: a duplicate guard needs"},
		{true, route + "idempotency: {name: a, by: address}", ":3: by must be visitor, everyone"},
		{true, route + "room: {name: a}", ":3: a room needs"},
		{true, route + "room: {name: a, capacity: 1, secret_file: absent.key}", ":3: secret_file: open "},
		{true, room + ", max_session: 1s}", ":3: max_session must be"},
		{true, room + ", opens_at: 2030-01-01 10:00}", ":3: opens_at must be"},
		{true, room + "}\n- match: /b\n  room: {name: a, capacity: 2}", `:5: the room "a" is defined at`},
		{true, "routes:\n- match: /a\n- match: /A", `:3: "/A" and "/a" at `},
		{true, "routes:\n- match: /api/*", ":2: match must be"},
		{true, "routes:\n- match: /users/:id", ":2: match must be"},
		{true, "routes:\n- match: /{a", ":2: match must be"},
		{true, "routes:\n- limits: []", ":2: match must be"},
		{true, "trusted_proxies: [localhost]\nroutes: []", `:1: the proxy "localhost"`},
		{true, "proxy_header: X-Real-IP\nroutes: []", ":1: proxy_header has no effect without trusted_proxies"},
		{true, "routes: []\nipv6_prefix: 200", ":2: ipv6_prefix must be"},
		{true, "routes: []\nredis_timeout: 100", ":2: expected a duration"},
	} {
		options := newOptions(t, c.config)
		if options.Redis = server.Admin; c.hasUpstream {
			options.Upstream = &url.URL{Scheme: "http", Host: server.Addr} // Check sends no request
		}
		if err := service.Check(options); err == nil || !strings.Contains(err.Error(), "sluice.yaml:") || !strings.Contains(err.Error(), c.expected) {
			t.Errorf("the error is %v, expected %q, for:\n%s", err, c.expected, c.config)
		}
	}
}

func TestConfigWithByteOrderMarkAndCRLF(t *testing.T) {
	t.Parallel()
	options := newOptions(t, "\uFEFFredis_timeout: 30s\r\nroutes:\r\n- match: get /A\r\n  on_failure: Closed\r\n  limits:\r\n  - name: a\r\n    rule: 1/HOUR\r\n    by: Everyone\r\n")
	options.Redis = testredis.Start(t).Admin
	client := startService(t, options)
	client.expectStatus(200, "GET /auth/a")
	client.expectStatus(429, "GET /auth/a")
}

func FuzzNormalizePath(f *testing.F) {
	for _, path := range []string{"/", "//login", "/a/../b", "/a%2Fb;c/%6C", `/a\..\b`, "/%"} {
		f.Add(path)
	}
	f.Fuzz(func(t *testing.T, path string) {
		resolved, _, err := normalizePath(path)
		if err != nil {
			return
		}
		if again, literal, err := normalizePath(resolved); err != nil || again != resolved || literal != resolved {
			t.Errorf("%q became %q, and then %q and %q with error %v", path, resolved, again, literal, err)
		}
	})
}

package gateway

import (
	"net/http"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

var loginSpellings = []string{
	"/login", "//login", "/%6Cogin", "/a/../login", "/./login", "/login/", "/LOGIN", "/login;a=b", "/login?a=b", "/%2Flogin",
}

func (c testClient) expectDecision(expected int, method, uri string, headers ...string) {
	c.t.Helper()
	c.expectStatus(expected, "GET /auth", append(headers, "X-Forwarded-Method", method, "X-Forwarded-Uri", uri)...)
}

func TestPathSpellingsDoNotEscapeTheirRoute(t *testing.T) {
	t.Parallel()
	g := startGateway(t, "", `trusted_proxies: 127.0.0.1
routes:
- {match: POST /login, limits: [{name: login, rule: blocked}]}
- {match: /api/, limits: [{name: api, rule: blocked}]}
- {match: /api/health}
- {match: "GET /items/{id}", limits: [{name: items, rule: blocked}]}
- {match: /Café, limits: [{name: cafe, rule: blocked}]}
- {match: Admin.Example.com/, limits: [{name: admin, rule: blocked}]}
`)
	for _, uri := range append([]string{"/login#a", `/\login`}, loginSpellings...) {
		g.expectDecision(429, "POST", uri)
	}
	g.expectDecision(429, "post", "/login")
	for expected, uris := range map[int][]string{
		200: {"/", "/login", "/api/health", "/apis", "/items/a/b", "/a/../b"},
		400: {"/%zz", "api", "/../api", "/a/..;/api/x", "/a/%2e%2e/api/x", "/api/x%2F..%2F..%2Fy", "/a/../api//../x"},
		429: {"/api", "/api/", "/api/../b", "/api/x/../health", "/api/health/../x", "/api%2Fx", "/items/a%2Fb", "/caf%C3%89"},
	} {
		for _, uri := range uris {
			g.expectDecision(expected, "GET", uri)
		}
	}
	g.expectDecision(429, "HEAD", "/items/1")
	g.expectDecision(429, "GET", "/", "X-Forwarded-Host", "ADMIN.example.com.:8443")
}

func TestForwardedHeadersCountOnlyFromTrustedProxies(t *testing.T) {
	t.Parallel()
	const routes = "routes: [{match: /a, limits: [{name: a, rule: 1/h}]}]"
	trusting := startGateway(t, "", "trusted_proxies: [127.0.0.1]\n"+routes)
	trusting.expectDecision(200, "GET", "/a", "X-Forwarded-For", "192.0.2.1")
	trusting.expectDecision(429, "GET", "/a", "X-Forwarded-For", "192.0.2.9, 192.0.2.1")
	trusting.expectDecision(200, "GET", "/a", "X-Forwarded-For", "192.0.2.2")
	trusting.expectStatus(429, "GET /auth/a", "X-Forwarded-For", "192.0.2.2", "X-Forwarded-Uri", "/b")
	trusting.expectStatus(400, "GET /auth")

	distrusting := startGateway(t, "", "trusted_proxies: [192.0.2.100]\n"+routes)
	distrusting.expectDecision(403, "GET", "/a")
	distrusting.expectStatus(200, "GET /auth/a", "X-Forwarded-For", "192.0.2.1")
	distrusting.expectStatus(429, "GET /auth/a", "X-Forwarded-For", "192.0.2.2")
}

func TestLimitsShareStateAndPolicyWithTheLibrary(t *testing.T) {
	t.Parallel()
	g := startGateway(t, "", `routes:
- match: /
  limits:
  - {name: trial, rule: 1/h, by: everyone, shadow: true}
  - {name: api, rule: 2/h, by: header X-Api-Key}
  - {name: system, rule: 100/h, by: everyone, cost: 10}
`)
	ctx, client := t.Context(), g.redis.Client()
	for _, expected := range []int{200, 200, 429, 429} {
		g.expectStatus(expected, "GET /auth/", "X-Api-Key", "secret")
	}
	rule, _ := ratelimit.ParseRule("100/h")
	system, err := ratelimit.New(client, "system", rule)
	requireNoError(t, err)
	result, err := system.AllowN(ctx, "everyone", 80)
	expectEqual(t, "taking what two allowed requests left", err == nil && result.Allowed && result.Remaining < 10, true)
	refusal := g.expectStatus(403, "GET /auth/", "X-Api-Key", "other", refusalStatusHeader, "403")
	expectEqual(t, statusHeader, refusal.header.Get(statusHeader), "429")

	policy, err := ratelimit.NewPolicy(client, "system")
	requireNoError(t, err)
	requireNoError(t, policy.SetOverride(ctx, "everyone", ratelimit.Unlimited(), 0))
	g.waitForStatus(http.StatusOK, "GET /auth/", "X-Api-Key", "other")
}

func TestOnFailureDecidesWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	options := newOptions(t, `routes:
- {match: /closed, on_failure: closed, limits: [{name: a, rule: 1/h}]}
- {match: /open, on_failure: open, limits: [{name: b, rule: 1/h}]}
- {match: /local, limits: [{name: c, rule: 1/h}]}
`)
	options.Redis = server.Admin
	client := startService(t, options)
	server.Kill()
	client.expectStatus(503, "GET /auth/closed")
	client.expectStatus(200, "GET /auth/open")
	client.expectStatus(200, "GET /auth/open")
	client.expectStatus(200, "GET /auth/local")
	client.expectStatus(429, "GET /auth/local")
}

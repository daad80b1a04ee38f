// Package gateway applies the routes config format to HTTP requests: as forward authentication for another proxy,
// or as a reverse proxy.
package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/clientip"
	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

type middleware = func(http.Handler) http.Handler

// A builder turns config into handlers, and collects every error.
type builder struct {
	service.RoutesInput
	file *yamlfile.File // the one being processed
	errs []error

	settings      settings
	proxies       clientip.Resolver
	commonOptions []ratelimit.MiddlewareOption
	rooms         map[string]*room
}

// Build implements service.Options.BuildRoutes. It returns every error in input.Files, and does not wait for Redis.
// When ctx ends, the idle connections to the upstream close.
func Build(ctx context.Context, input service.RoutesInput) (http.Handler, error) {
	b := &builder{RoutesInput: input, rooms: map[string]*room{}}
	configs := b.decodeFiles()
	if len(b.errs) > 0 {
		return nil, errors.Join(b.errs...)
	}
	var destination http.Handler = http.HandlerFunc(allowRequest)
	if b.Upstream != nil {
		destination = b.newProxy(ctx)
	}
	routes := newRouter(destination)
	for i, config := range configs {
		b.file = b.Files[i]
		for _, entry := range config.Routes {
			if err := routes.addRoute(entry.Value.Match.Value, yamlfile.FormatPosition(b.file.Name, entry.Line), b.buildRoute(entry.Value)); err != nil {
				b.addError(cmp.Or(entry.Value.Match.Line, entry.Line), "%w", err)
			}
		}
	}
	if len(b.errs) > 0 {
		return nil, errors.Join(b.errs...)
	}
	if b.Upstream == nil {
		return &forwardAuth{routes: routes, proxies: b.proxies, logger: b.Logger}, nil
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { routes.serveRequest(w, r, r.URL.EscapedPath()) }), nil
}

func (b *builder) addError(line int, format string, args ...any) {
	b.errs = append(b.errs, b.file.Errorf(line, format, args...))
}

// optionNames replaces the Go names in the library's errors with the config's keys.
var optionNames = strings.NewReplacer(
	loader.ErrBadArgument.Error()+": ", "", "rate-limit middleware: ", "", "sluice: ", "",
	"FailLocal(instances), FailOpen() or FailClosed()", "set the route's on_failure to local, open or closed",
	"FailLocal", "instances", "the Budget", "redis_timeout", "IPv6Prefix", "ipv6_prefix",
	"ProxyHeader", "proxy_header", "TrustProxies", "trusted_proxies", "maxDuration", "max_duration",
	"Capacity", "capacity", "RatePeriod", "rate_period", "Rate ", "rate ", "MaxQueue", "max_queue",
	"MaxSession", "max_session", "Session", "session", "ClaimWindow", "claim_window", "MaxAway", "max_away",
	"OpensAt", "opens_at", "HomePath", "home_path", "CookieDomain", "cookie_domain", "Secrets", "secret_file", "Page:", "page_file:",
	"Remember", "remember", "Wait", "wait", "MaxBody", "max_body", "MaxResponse", "max_response",
)

// checkResult records an error of the library, and reports whether err is nil.
func (b *builder) checkResult(line int, err error) bool {
	if err != nil {
		b.addError(line, "%s", optionNames.Replace(err.Error()))
	}
	return err == nil
}

// requireUpstream refuses a setting that forward authentication cannot honour. A line of 0 means that it is absent.
func (b *builder) requireUpstream(line int, setting, reason string) bool {
	if line != 0 && b.Upstream == nil {
		b.addError(line, "%s needs --upstream: forward authentication %s", setting, reason)
	}
	return line != 0 && b.Upstream != nil
}

func (b *builder) decodeFiles() []fileConfig {
	configs := make([]fileConfig, len(b.Files))
	var settingsFile string
	for i, file := range b.Files {
		b.file = file
		switch err := file.Decode(&configs[i]); {
		case err != nil:
			b.errs = append(b.errs, err)
		case reflect.ValueOf(configs[i].settings).IsZero():
		case settingsFile != "":
			b.addError(0, "top-level settings apply to all files, so only one may have them, and %s does", settingsFile)
		default:
			settingsFile = file.Name
			b.applySettings(configs[i].settings)
		}
	}
	return configs
}

var fieldStyles = map[string]ratelimit.FieldStyle{
	"ietf": ratelimit.IETFFields, "ietf-draft-11": ratelimit.IETFDraft11Fields, "x-ratelimit": ratelimit.XRateLimitFields, "none": ratelimit.NoFields,
}

func (b *builder) applySettings(s settings) {
	b.settings = s
	b.requireUpstream(s.RewritesHost.Line, "rewrite_host", "sends no request to the site")
	if !b.checkResult(s.TrustedProxies.Line, b.proxies.Trust(strings.Join(s.TrustedProxies.Value, ","))) {
		return
	}
	style, isKnown := fieldStyles[strings.ToLower(cmp.Or(s.Fields.Value, "ietf"))]
	if !isKnown {
		b.addError(s.Fields.Line, "fields must be ietf, ietf-draft-11, x-ratelimit or none, not %q", s.Fields.Value)
	}
	b.commonOptions = []ratelimit.MiddlewareOption{ratelimit.TrustProxies(s.TrustedProxies.Value...), ratelimit.Fields(style)}
	b.addCommonOption(s.ProxyHeader.Line, ratelimit.ProxyHeader(s.ProxyHeader.Value))
	b.addCommonOption(s.IPv6Prefix.Line, ratelimit.IPv6Prefix(s.IPv6Prefix.Value))
	b.addCommonOption(s.RedisTimeout.Line, ratelimit.Budget(s.RedisTimeout.Value))
	if s.InstanceCount.Line != 0 && s.InstanceCount.Value < 1 {
		b.addError(s.InstanceCount.Line, "instances must be at least 1, not %d", s.InstanceCount.Value)
	}
}

// addCommonOption validates option on its own, so that an error has the setting's line and not that of each route.
func (b *builder) addCommonOption(line int, option ratelimit.MiddlewareOption) {
	if line == 0 {
		return
	}
	options := append(slices.Clip(b.commonOptions), option)
	if _, err := ratelimit.NewHTTPEnforcer(b.newUnlimitedLimiter(), options...); b.checkResult(line, err) {
		b.commonOptions = options
	}
}

// buildRoute returns the route's middleware, outermost first. The room precedes the limits, because a waiter's polls
// must not use up the allowance that they need once admitted.
func (b *builder) buildRoute(config routeConfig) (chain []middleware) {
	scope := routeScope{hasRoom: config.Room.Line != 0, failureMode: b.parseFailureMode(config.OnFailure)}
	if b.requireUpstream(config.Room.Line, "room", "cannot set the room's cookie on the site's responses") {
		chain = append(chain, b.buildRoom(config.Room, scope))
	}
	if enforcer := b.buildEnforcer(config.Limits, scope); enforcer != nil {
		chain = append(chain, newLimitMiddleware(enforcer))
	}
	if b.requireUpstream(config.Idempotency.Line, "idempotency", "sees neither the body nor the response") {
		chain = append(chain, b.buildIdempotency(config.Idempotency, scope))
	}
	if b.requireUpstream(config.DoubleClick.Line, "double_click", "sees neither the body nor the response") {
		chain = append(chain, b.buildDoubleClick(config.DoubleClick, scope))
	}
	return slices.DeleteFunc(chain, func(wrap middleware) bool { return wrap == nil }) // nil follows a recorded error
}

// routeScope is what the parts of a route need to know about it.
type routeScope struct {
	hasRoom     bool
	failureMode string // "local", "open", "closed", or empty if the route has no on_failure
}

func (b *builder) parseFailureMode(text yamlfile.Located[string]) string {
	mode := strings.ToLower(text.Value)
	if text.Line != 0 && !slices.Contains([]string{"local", "open", "closed"}, mode) {
		b.addError(text.Line, "on_failure must be local, open or closed, not %q", text.Value)
		return "closed"
	}
	return mode
}

func (b *builder) newUnlimitedLimiter() *ratelimit.Limiter {
	limiter, err := ratelimit.New(b.Client, "(route)", ratelimit.Unlimited())
	if err != nil {
		panic(fmt.Errorf("gateway: RoutesInput.Client is invalid: %w", err))
	}
	return limiter
}

package gateway

import (
	"net/http"
	"strings"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/loader"
)

type guardConstructor func(*loader.Client, string, func(*http.Request) string, ...dedupe.Option) (middleware, error)

func (b *builder) buildIdempotency(entry yamlfile.Located[idempotencyConfig], scope routeScope) middleware {
	config := entry.Value
	var options []dedupe.Option
	if config.RequiresKey {
		options = append(options, dedupe.RequireKey())
	}
	if config.MaxResponse != 0 {
		options = append(options, dedupe.MaxResponse(config.MaxResponse))
	}
	if config.KeyHeader != "" {
		if !isValidFieldName(config.KeyHeader) {
			b.addError(entry.Line, "key_header must be the name of a header, not %q", config.KeyHeader)
		}
		options = append(options, dedupe.KeyFrom(source{"header", config.KeyHeader}.readValue))
	}
	return b.buildGuard(dedupe.Idempotency, entry.Line, config.guardConfig, scope, options)
}

func (b *builder) buildDoubleClick(entry yamlfile.Located[guardConfig], scope routeScope) middleware {
	var options []dedupe.Option
	if scope.failureMode == "open" {
		options = append(options, dedupe.FailOpen())
	}
	return b.buildGuard(dedupe.DoubleClick, entry.Line, entry.Value, scope, options)
}

func (b *builder) buildGuard(newGuard guardConstructor, line int, config guardConfig, scope routeScope, options []dedupe.Option) middleware {
	// An address is not a source here: users behind one address would get each other's responses.
	sources := b.parseSources(config.By, scope)
	if config.Name == "" || len(sources) == 0 {
		b.addError(line, "a duplicate guard needs a name, and a by that identifies the user, such as header Authorization")
		return nil
	}
	if config.Remember != 0 {
		options = append(options, dedupe.Remember(config.Remember))
	}
	if config.Wait != 0 {
		options = append(options, dedupe.Wait(config.Wait))
	}
	if config.MaxBody != 0 {
		options = append(options, dedupe.MaxBody(config.MaxBody))
	}
	guard, err := newGuard(b.Client, config.Name, func(r *http.Request) string {
		values := make([]string, len(sources))
		for i, source := range sources {
			values[i] = source.readValue(r)
		}
		// No value contains a line feed, and trimming only the end keeps each value's index.
		return strings.TrimRight(strings.Join(values, "\n"), "\n")
	}, options...)
	b.checkResult(line, err)
	return guard
}

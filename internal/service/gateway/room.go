package gateway

import (
	"bytes"
	"html/template"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

// A room is a waiting room that one or more routes use. Its middleware is nil after an error.
type room struct {
	config   roomConfig
	position string
	guard    middleware
	// bypass admits every request, and lets its handler call waitroom.Leave.
	bypass middleware
}

// roomCache keeps each waitroom.Room across reloads, with its subscription and its list of ended sessions.
type roomCache struct{ sync.Map }

type roomCacheKey struct {
	name   string
	config waitroom.Config
}

// buildRoom defines a room, or returns the guard of an earlier one with that name.
func (b *builder) buildRoom(entry yamlfile.Located[roomConfig], scope routeScope) middleware {
	config := entry.Value
	if defined := b.rooms[config.Name]; defined != nil {
		if !reflect.DeepEqual(config, roomConfig{Name: config.Name}) && !reflect.DeepEqual(config, defined.config) {
			b.addError(entry.Line, "the room %q is defined at %s, so give only its name here", config.Name, defined.position)
		}
		return defined.guard
	}
	if config.Name == "" || config.Capacity == 0 || len(config.SecretFiles.Value) == 0 {
		b.addError(entry.Line, "a room needs a name, a capacity and a secret_file, unless an earlier route defines it")
		return nil
	}
	defined := &room{config: config, position: yamlfile.FormatPosition(b.file.Name, entry.Line)}
	b.rooms[config.Name] = defined
	errorCount := len(b.errs)
	shared, options := b.getSharedRoom(entry), b.buildRoomOptions(config, scope)
	if len(b.errs) > errorCount {
		return nil
	}
	var err error
	if defined.guard, err = waitroom.Middleware(shared, options); err == nil {
		options.Bypass = func(*http.Request) bool { return true }
		defined.bypass, err = waitroom.Middleware(shared, options)
	}
	b.checkResult(entry.Line, err)
	return defined.guard
}

func (b *builder) getSharedRoom(entry yamlfile.Located[roomConfig]) *waitroom.Room {
	c := entry.Value
	key := roomCacheKey{c.Name, waitroom.Config{
		Capacity: c.Capacity, Rate: c.Rate, RatePeriod: c.RatePeriod, MaxQueue: c.MaxQueue,
		Session: c.Session, MaxSession: c.MaxSession, ClaimWindow: c.ClaimWindow, MaxAway: c.MaxAway,
	}}
	if c.OpensAt.Line != 0 {
		opensAt, err := time.Parse(time.RFC3339, c.OpensAt.Value)
		if err != nil {
			b.addError(c.OpensAt.Line, "opens_at must be a time with an offset, such as 2030-06-01T10:00:00+02:00, not %q", c.OpensAt.Value)
		}
		key.config.OpensAt = opensAt.UTC()
	}
	created, err := waitroom.New(b.Client, key.name, key.config)
	if !b.checkResult(entry.Line, err) {
		return nil
	}
	cached, _ := core.GetShared((*core.Client)(b.Client), func() *roomCache { return &roomCache{} }).LoadOrStore(key, created)
	return cached.(*waitroom.Room)
}

func (b *builder) buildRoomOptions(config roomConfig, scope routeScope) waitroom.Options {
	options := waitroom.Options{Title: config.Title, HomePath: config.HomePath, CookieDomain: config.CookieDomain}
	options.Timeout = min(max(b.settings.RedisTimeout.Value, time.Second), time.Minute)
	for _, name := range config.SecretFiles.Value {
		secret, err := os.ReadFile(b.resolvePath(name))
		if err != nil {
			b.addError(config.SecretFiles.Line, "secret_file: %w (create one with: openssl rand -hex 32)", err)
		}
		// Copies of a text secret must agree whether or not an editor has added a line ending or a byte order mark.
		if utf8.Valid(secret) {
			secret = bytes.Trim(secret, "\uFEFF \t\r\n")
		}
		options.Secrets = append(options.Secrets, secret)
	}
	if config.PageFile.Line != 0 {
		var err error
		if options.Page, err = template.ParseFiles(b.resolvePath(config.PageFile.Value)); err != nil {
			b.addError(config.PageFile.Line, "page_file: %w", err)
		}
	}
	for _, limit := range config.JoinLimits {
		if limit.Value.CountsFailures.Value || isInFlightRule(limit.Value.Rule.Value) {
			b.addError(limit.Line, "join_limits cannot have count_failures or an in-flight rule: a join has no response or duration")
		}
	}
	scope.hasRoom = false
	if enforcer := b.buildEnforcer(config.JoinLimits, scope); enforcer != nil {
		options.BeforeJoin = func(w http.ResponseWriter, r *http.Request) bool {
			decision := enforcer.Check(w, r)
			decision.Done(ratelimit.Succeeded)
			return decision.Allowed
		}
	}
	return options
}

// resolvePath interprets a relative path from the directory of the config file.
func (b *builder) resolvePath(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(filepath.Dir(b.file.Name), path)
}

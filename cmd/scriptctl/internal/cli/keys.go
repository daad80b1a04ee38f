package cli

import (
	"strings"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// NewOfflineClient can name keys, and cannot call Redis.
func (a *App) NewOfflineClient() *loader.Client { return loader.New(nil, loader.Prefix(a.Prefix)) }

// GetKeyRoot is what every key and channel starts with: the prefix as the library escapes it, and a colon.
func (a *App) GetKeyRoot() string {
	return strings.TrimSuffix(lock.Key((*core.Client)(a.NewOfflineClient()).GetPrefix(), "n"), "lock:n")
}

// EscapeGlob returns a Redis glob pattern that matches exactly text.
func EscapeGlob(text string) string { return keyname.EscapeGlob(text) }

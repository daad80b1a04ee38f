// Package policystore reads, writes and follows the stored policy of a limiter. It treats rules as text; package
// ratelimit interprets them.
package policystore

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/keyname"
)

const (
	// maxWritesPerCall is below the script's maximum, so that an import delays decisions only briefly.
	maxWritesPerCall = 100
	maxLoadAttempts  = 5
)

// Store is the policy of one limiter name.
type Store struct {
	client *core.Client
	name   string
	key    string
}

// New returns the store of the limiter name. It does no I/O.
func New(client *core.Client, name string) Store {
	return Store{client, name, keyname.BuildPolicyKey(client.GetPrefix(), name)}
}

func (s Store) call(ctx context.Context, args ...any) (core.Reply, error) {
	return s.client.Call(ctx, "policy", []string{s.key}, args...)
}

// Write sets an entry, or deletes it if its Value is empty.
type Write struct {
	Entry
	// TTL, if positive, sets the expiry relative to the server's clock.
	TTL time.Duration
	// IfAbsent leaves an existing entry unchanged.
	IfAbsent bool
}

// Apply performs writes in order, 100 per atomic call, and returns how many entries changed.
func (s Store) Apply(ctx context.Context, writes ...Write) (changedCount int, err error) {
	for chunk := range slices.Chunk(writes, maxWritesPerCall) {
		args := []any{"SET"}
		for _, write := range chunk {
			args = appendWrite(args, write)
		}
		reply, err := s.call(ctx, args...)
		if err != nil {
			return changedCount, err
		}
		changedCount += int(reply.Int(field.UpdateChanged))
	}
	return changedCount, nil
}

// NotifyReset tells followers that the state of subject was changed by an operator. It writes nothing if the limiter has
// no stored policy. A failure is ignored, because the notification only shortens the time that a cached result is used.
func (s Store) NotifyReset(ctx context.Context, subject Subject) {
	_, _ = s.Apply(ctx, Write{Entry: Entry{Field: Field{KindReset, subject}}})
}

func appendWrite(args []any, write Write) []any {
	if write.Kind == KindAssignment {
		write.Value = keyname.EscapeSubject(write.Value)
	}
	args = append(args, "ENTRY", write.String())
	if write.Value != "" {
		args = append(args, "VALUE", write.Value)
	}
	if write.ExpiresAtMs != 0 {
		args = append(args, "UNTIL", write.ExpiresAtMs)
	}
	if write.IfAbsent {
		args = append(args, "NX")
	}
	return appendTTL(args, write.TTL)
}

func appendTTL(args []any, ttl time.Duration) []any {
	if ttl > 0 {
		return append(args, "FOR", max(1, ttl.Milliseconds()))
	}
	return args
}

// Grant is the balance of extra units of one subject.
type Grant struct {
	store Store
	field string
}

// GetGrant returns the grant of subject. It does no I/O.
func (s Store) GetGrant(subject Subject) Grant { return Grant{s, Field{KindGrant, subject}.String()} }

// Add adds units, which expire after ttl if that is positive.
func (g Grant) Add(ctx context.Context, units int64, ttl time.Duration) (balance int64, err error) {
	_, balance, err = g.call(ctx, appendTTL([]any{"GRANT", g.field, units}, ttl)...)
	return balance, err
}

// Draw takes units, or none if the balance is lower.
func (g Grant) Draw(ctx context.Context, units int64) (drawn, balance int64, err error) {
	return g.call(ctx, "DRAW", g.field, units)
}

// DrawUpTo takes units, or the whole balance if that is lower.
func (g Grant) DrawUpTo(ctx context.Context, units int64) (drawn, balance int64, err error) {
	return g.call(ctx, "DRAW", g.field, units, "PARTIAL")
}

// Return gives drawn units back.
func (g Grant) Return(ctx context.Context, units int64) (balance int64, err error) {
	_, balance, err = g.call(ctx, "RETURN", g.field, units)
	return balance, err
}

// ReadBalance returns the units that are left.
func (g Grant) ReadBalance(ctx context.Context) (balance int64, err error) {
	_, balance, err = g.call(ctx, "BALANCE", g.field)
	return balance, err
}

func (g Grant) call(ctx context.Context, args ...any) (units, balance int64, err error) {
	reply, err := g.store.call(ctx, args...)
	if err != nil {
		return 0, 0, err
	}
	return reply.Int(field.BalanceUnits), reply.Int(field.BalanceBalance), nil
}

// changes is a reply of the operation CHANGES.
type changes struct {
	cursor, status string
	entries        []Entry
	entryCount     int
	timeMs         int64
}

const (
	statusCurrent = "current"
	statusMore    = "more"
	statusReload  = "reload"
)

// readChanges returns all changes after cursor, with the status "current" or "reload".
func (s Store) readChanges(ctx context.Context, cursor string) (changes, error) {
	result := changes{cursor: cursor, status: statusMore}
	for result.status == statusMore {
		reply, err := s.call(ctx, "CHANGES", result.cursor)
		if err != nil {
			return changes{}, err
		}
		result = changes{
			cursor: reply.Text(field.ChangesCursor), status: reply.Text(field.ChangesStatus),
			entries:    append(result.entries, parseEntries(reply.List(field.ChangesEntries))...),
			entryCount: int(reply.Int(field.ChangesEntryCount)), timeMs: reply.Int(field.ChangesTime),
		}
	}
	return result, nil
}

// Snapshot is every entry that existed at one moment, including expired ones that are not deleted yet.
type Snapshot struct {
	Entries map[Field]Entry
	// TimeMs is that moment, by the server's clock.
	TimeMs int64

	cursor string
}

// ReadSnapshot scans the store, and then applies the changes that were made during the scan.
func (s Store) ReadSnapshot(ctx context.Context) (Snapshot, error) {
	for range maxLoadAttempts {
		head, err := s.readChanges(ctx, "none")
		if err != nil {
			return Snapshot{}, err
		}
		entries := make(map[Field]Entry, head.entryCount)
		if head.entryCount == 0 {
			return Snapshot{Entries: entries, TimeMs: head.timeMs, cursor: head.cursor}, nil
		}
		if err := s.scanEntries(ctx, entries); err != nil {
			return Snapshot{}, err
		}
		tail, err := s.readChanges(ctx, head.cursor)
		if err != nil {
			return Snapshot{}, err
		}
		for _, entry := range tail.entries {
			if entries[entry.Field] = entry; entry.Value == "" {
				delete(entries, entry.Field)
			}
		}
		// A scan that continues on another server after a failover skips entries, which only the count reveals.
		if tail.status == statusCurrent && len(entries) == tail.entryCount {
			return Snapshot{Entries: entries, TimeMs: tail.timeMs, cursor: tail.cursor}, nil
		}
	}
	return Snapshot{}, fmt.Errorf("sluice: %s changed too fast to be read in %d attempts", s.key, maxLoadAttempts)
}

func (s Store) scanEntries(ctx context.Context, entries map[Field]Entry) error {
	for cursor := "0"; ; {
		reply, err := s.call(ctx, "SCAN", cursor)
		if err != nil {
			return err
		}
		for _, entry := range parseEntries(reply.List(field.PageEntries)) {
			entries[entry.Field] = entry
		}
		if cursor = reply.Text(field.PageCursor); cursor == "0" {
			return nil
		}
	}
}

// Package sha reads manifest.json, which states each script's SHA-1, keys, operations, arguments and replies.
//
// The manifest is generated from the scripts' headers. Programs in other languages read the same file.
package sha

import (
	_ "embed"
	"encoding/json"
	"strings"
	"sync"
)

// Version is the release of Sluice.
const Version = "0.2.0"

// JSON is the text of manifest.json.
//
//go:embed manifest.json
var JSON string

// Manifest describes one release of the scripts.
type Manifest struct {
	Version string `json:"version"`
	// LibraryDigest tells apart two function libraries of one version. The function sluice_version returns both.
	LibraryDigest string      `json:"library_digest"`
	Scripts       []*Script   `json:"scripts"`
	KeyVectors    []KeyVector `json:"key_vectors"`

	CalendarVectors []CalendarVector `json:"calendar_vectors"`
}

// Script describes one script.
type Script struct {
	Name        string `json:"name"`
	SHA1        string `json:"sha1"`
	Summary     string `json:"summary"`
	Description string `json:"description"`
	// Example is the keys, a comma and the arguments, as redis-cli --eval takes them.
	Example string `json:"example"`
	Cost    string `json:"cost"`
	// Keys lists the keys of one item or, where KeysPerItem is 0, of the whole call.
	Keys []Key `json:"keys"`
	// KeysPerItem is 0 where all items share the keys, and -1 where it depends on the arguments.
	KeysPerItem int          `json:"keys_per_item"`
	Operations  []*Operation `json:"operations"`
	// Clauses are groups of arguments that may repeat within an operation.
	Clauses   []*Operation `json:"clauses,omitempty"`
	Arguments []*Argument  `json:"arguments"`
	Replies   []*Reply     `json:"replies"`
}

// Key describes one entry of KEYS.
type Key struct {
	Name        string `json:"name"`
	Description string `json:"description"`
}

// Operation describes what the first argument selects. Required, Options and Reply refer to the
// script's Arguments and Replies by name.
type Operation struct {
	Name        string   `json:"name"`
	Description string   `json:"description"`
	Required    []string `json:"required"`
	Options     []string `json:"options"`
	Reply       string   `json:"reply,omitempty"`
	MaxItems    int      `json:"max_items,omitempty"`
	ReadOnly    bool     `json:"read_only"`
	// ResendSafe says that running it twice does no more than running it once.
	ResendSafe bool `json:"resend_safe"`
	// Urgent marks clean-up and renewals, which must not wait behind new work.
	Urgent bool `json:"urgent"`
	// Frees marks an operation that only deletes state, and so must run over maxmemory too.
	Frees bool `json:"frees"`
	// Function is the name of this operation in the function library.
	Function string `json:"function,omitempty"`
}

// Kind is the type of an argument or a reply field.
type Kind string

// The kinds of argument. A reply field is an Integer, a Text or a List.
const (
	Integer Kind = "integer" // a whole number from Min to Max
	Text    Kind = "text"    // any Min to Max bytes
	Choice  Kind = "choice"  // one of Choices, in any letter case
	Flag    Kind = "flag"    // a keyword with no value
	Trailer Kind = "trailer" // a flag that appends one value to the whole reply
	Clause  Kind = "clause"  // a keyword that opens one of the script's Clauses
	Keys    Kind = "keys"    // a count from Min to Max, then that many keys, which are appended to KEYS
	List    Kind = "list"    // a nested array
)

// Argument describes a required argument or an option.
type Argument struct {
	Name    string   `json:"name"`
	Keyword string   `json:"keyword"`
	Kind    Kind     `json:"kind"`
	Min     int64    `json:"min"`
	Max     int64    `json:"max"`
	Choices []string `json:"choices,omitempty"`
	// Each says that EACH can give it a value per item.
	Each        bool   `json:"each"`
	Description string `json:"description"`
}

// Reply lists the fields that an operation answers for each item.
type Reply struct {
	Name   string  `json:"name"`
	Fields []Field `json:"fields"`
}

// Field describes one value of a reply.
type Field struct {
	Name        string `json:"name"`
	Kind        Kind   `json:"kind"`
	Description string `json:"description"`
}

// KeyVector is a worked example of the rule for key names, for testing a client in another language.
type KeyVector struct {
	Family string            `json:"family"`
	Input  map[string]string `json:"input"`
	Keys   []string          `json:"keys"`
}

// CalendarVector is a worked example of a calendar quota's window, for testing a client in another language.
type CalendarVector struct {
	Description string `json:"description"`
	// Zone is an IANA time zone, and Unit is "day", "week" or "month".
	Zone string `json:"zone"`
	Unit string `json:"unit"`
	// StartDay is the first day of a week (0 is Sunday) or of a month (1 to 31). It is 0 for the unit "day".
	StartDay int `json:"start_day"`
	// FromMS and UntilMS are the arguments FROM and UNTIL at the Unix time NowMS.
	NowMS   int64 `json:"now_ms"`
	FromMS  int64 `json:"from_ms"`
	UntilMS int64 `json:"until_ms"`
}

var embedded = sync.OnceValue(func() *Manifest {
	manifest := new(Manifest)
	if err := json.Unmarshal([]byte(JSON), manifest); err != nil {
		panic("sluice: the embedded manifest is damaged: " + err.Error())
	}
	return manifest
})

// Read returns the manifest of the embedded scripts. It is shared, and must not be changed.
func Read() *Manifest { return embedded() }

// Script returns the script with this name, or nil.
func (m *Manifest) Script(name string) *Script {
	return find(m.Scripts, func(s *Script) bool { return s.Name == name })
}

// Operation returns the operation with this name in any letter case, or nil.
func (s *Script) Operation(name string) *Operation {
	return find(s.Operations, func(o *Operation) bool { return strings.EqualFold(o.Name, name) })
}

// Clause returns the clause that this keyword opens, or nil.
func (s *Script) Clause(keyword string) *Operation {
	return find(s.Clauses, func(o *Operation) bool { return strings.EqualFold(o.Name, keyword) })
}

// Argument returns the argument with this name, or nil.
func (s *Script) Argument(name string) *Argument {
	return find(s.Arguments, func(a *Argument) bool { return a.Name == name })
}

// Keyword returns the argument with this keyword in any letter case, or nil.
func (s *Script) Keyword(keyword string) *Argument {
	return find(s.Arguments, func(a *Argument) bool { return strings.EqualFold(a.Keyword, keyword) })
}

// Reply returns the reply with this name, or nil.
func (s *Script) Reply(name string) *Reply {
	return find(s.Replies, func(r *Reply) bool { return r.Name == name })
}

func find[T any](list []*T, match func(*T) bool) *T {
	for _, candidate := range list {
		if match(candidate) {
			return candidate
		}
	}
	return nil
}

package waitroom

import (
	"errors"
	"html/template"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
)

var testSecret = []byte(strings.Repeat("s", 32))

func assertNamesField(t *testing.T, err error, field string) {
	t.Helper()
	if !errors.Is(err, loader.ErrBadArgument) || !strings.Contains(err.Error(), ": "+field+" ") {
		t.Errorf("%s: got %v", field, err)
	}
}

func TestAWrongConfigNamesItsField(t *testing.T) {
	client := sluicetest.New(t).Client
	for field, config := range map[string]Config{
		"Capacity":    {},
		"Rate":        {Capacity: 1, Rate: -1},
		"RatePeriod":  {Capacity: 1, RatePeriod: time.Second},
		"MaxQueue":    {Capacity: 1, MaxQueue: 5_000_001},
		"Session":     {Capacity: 1, Session: 600},
		"MaxSession":  {Capacity: 1, MaxSession: time.Minute},
		"ClaimWindow": {Capacity: 1, ClaimWindow: 2 * time.Hour},
		"MaxAway":     {Capacity: 1, MaxAway: -time.Second},
		"OpensAt":     {Capacity: 1, OpensAt: time.Unix(1_800_000_000_000, 0)},
	} {
		_, err := New(client, "tickets", config)
		assertNamesField(t, err, field)
	}
	_, err := New(client, "", Config{Capacity: 1})
	assertNamesField(t, err, "the name")
}

func TestTheScriptTakesEveryConfigThatNewDoes(t *testing.T) {
	client, ms := sluicetest.New(t).Client, time.Millisecond
	for _, config := range []Config{
		{1, 1, ms, 1, ms, ms, 10 * ms, ms, time.Unix(0, 0)},
		{
			maxCapacity, maxCapacity, maxRatePeriod, maxQueueLength, maxDuration, maxDuration, time.Hour, maxDuration,
			time.UnixMilli(maxOpensAtMs - 1),
		},
	} {
		room, err := New(client, "tickets", config)
		if err == nil {
			_, err = room.Join(t.Context(), strings.Repeat("v", 512))
		}
		if err != nil {
			t.Fatal(err)
		}
		_, err = room.Join(t.Context(), "")
		assertNamesField(t, err, "the visitor")
	}
}

func TestWrongOptionsNameTheirField(t *testing.T) {
	room, _ := New(sluicetest.New(t).Client, "tickets", Config{Capacity: 1})
	secrets := [][]byte{testSecret}
	for field, options := range map[string]Options{
		"Secrets":      {},
		"Secrets[1]":   {Secrets: [][]byte{testSecret, []byte("hunter2")}},
		"CookieDomain": {Secrets: secrets, CookieDomain: "https://shop.example"},
		"Page:":        {Secrets: secrets, Page: template.Must(template.New("").Parse("{{.Rank}}"))},
		"HomePath":     {Secrets: secrets, HomePath: "//example.com"},
		"Timeout":      {Secrets: secrets, Timeout: -1},
	} {
		_, err := Middleware(room, options)
		assertNamesField(t, err, field)
	}
	assertNamesField(t, Leave(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil)), "the request")
}

// Visitors hold this cookie across a deployment, so every later release has to read it.
const releasedCookie = "AQIBAAABoxhcUAAAAAGjGFxT6AAAAaMYZXuoAAAAB2FkYR7p-GpvnYpbnPMkJtfRbplVe_0KMfwW2FGN8Wb0jqJK"

var releasedCredential = credential{claims{stageAdmitted, true, 1_800_000_000_000, 1_800_000_001_000, 1_800_000_601_000, 7}, "ada"}

func TestAReleasedCookieIsRead(t *testing.T) {
	s := newSigner("sluice:room:{tickets}:settings", "", [][]byte{testSecret})
	if c, valid := s.decode(releasedCookie); !valid || c != releasedCredential || s.name != "sluice_room_f72ae2bb" {
		t.Errorf("got %+v from %s=%s", c, s.name, s.encode(releasedCredential))
	}
}

func FuzzCookie(f *testing.F) {
	s := newSigner("sluice:room:{tickets}:settings", "", [][]byte{testSecret})
	for _, seed := range []string{releasedCookie, releasedCookie[1:], releasedCookie[:44], releasedCookie + "A", "", "AQ", "%%"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		if c, valid := s.decode(value); valid && c != releasedCredential {
			t.Errorf("%q passed for %+v", value, c)
		}
	})
}

func TestWaitsAndPositionsAreFormatted(t *testing.T) {
	for wait, expected := range map[time.Duration]string{
		0: "less than a minute", 89 * time.Second: "about a minute", 90 * time.Second: "about 2 minutes",
		100 * time.Minute: "about 2 hours", 72 * time.Hour: "about 3 days",
	} {
		if got := formatWait(wait); got != expected {
			t.Errorf("%v: got %q", wait, got)
		}
	}
	for position, expected := range map[int]string{999: "999", 1000: "1,000", 1234567: "1,234,567"} {
		if got := (View{Position: position}).Place(); got != expected {
			t.Errorf("got %q", got)
		}
	}
}

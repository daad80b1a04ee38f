package interop

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sha"
	"github.com/sluice/sluice/sluicetest"
)

func TestCalendarHelpersMatchTheVectors(t *testing.T) {
	t.Parallel()
	vectors := sha.Read().CalendarVectors
	input, err := json.Marshal(vectors)
	if err != nil {
		t.Fatal(err)
	}
	for language, driver := range map[string]string{"python": "testdata/find_windows.py", "node": "testdata/find_windows.mjs"} {
		command := exec.CommandContext(t.Context(), examples[language][0], driver)
		command.Stdin, command.Stderr = bytes.NewReader(input), os.Stderr
		output, err := command.Output()
		lines := strings.Split(strings.TrimSpace(string(output)), "\n")
		if err != nil || len(lines) != len(vectors) {
			t.Fatalf("%s printed %d lines for %d vectors: %v", language, len(lines), len(vectors), err)
		}
		for index, vector := range vectors {
			if expected := fmt.Sprint(vector.FromMS, vector.UntilMS); lines[index] != expected {
				t.Errorf("%s, %s: got %s, expected %s", language, vector.Description, lines[index], expected)
			}
		}
	}
}

// checkSharedQuota takes 8 of the examples' 10 daily units from Go, and one each from Python and Node.
func checkSharedQuota(t *testing.T, client *loader.Client, url string) {
	t.Helper()
	zone, err := time.LoadLocation("Europe/Berlin")
	if err != nil {
		t.Fatal(err)
	}
	limiter, err := ratelimit.New(client, "reports", ratelimit.Daily(10, zone))
	if err != nil {
		t.Fatal(err)
	}
	result, err := limiter.AllowN(t.Context(), escapedName, 8)
	if err != nil || !result.Allowed {
		t.Fatalf("Go got %+v, %v", result, err)
	}
	if result.ResetAfter < time.Minute {
		time.Sleep(result.ResetAfter) // midnight would reset the quota between the calls below
		checkSharedQuota(t, client, url)
		return
	}
	for index, language := range []string{"python", "node"} {
		output, err := newExampleCommand(t, url, language, "quota", escapedName).Output()
		if expected := fmt.Sprintf("allowed, %d left\n", 1-index); string(output) != expected {
			t.Fatalf("%s printed %q, %v; expected %q", language, output, err, expected)
		}
	}
}

func TestLanguagesShareOneQuota(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	checkSharedQuota(t, server.Client(), server.URL())
}

func TestCalendarHelpersFollowTheServerClock(t *testing.T) {
	t.Parallel()
	// Berlin's day of 25 hours starts at 22:00 UTC on the previous date.
	server := sluicetest.NewAt(t, time.Date(2024, time.October, 26, 22, 0, 0, 0, time.UTC))
	checkSharedQuota(t, server.Client, server.URL())
	for _, language := range []string{"python", "node"} {
		output, _ := newExampleCommand(t, server.URL(), language, "quota", escapedName).Output()
		if expected := fmt.Sprintf("refused, retry in %d ms\n", (25 * time.Hour).Milliseconds()); string(output) != expected {
			t.Errorf("%s printed %q, expected %q", language, output, expected)
		}
	}
}

// Package clitest runs scriptctl command lines in the test's process. A test binary links only the groups that it names.
package clitest

import (
	"context"
	"encoding/json"
	"io"
	"strings"
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
)

// A Runner is a scriptctl that has some of the command groups.
type Runner struct{ groups []cli.Group }

// NewRunner returns a Runner for groups.
func NewRunner(groups ...cli.Group) Runner { return Runner{groups} }

// Execute runs args with the given streams and returns the exit status.
func (r Runner) Execute(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	return (&cli.App{Stdin: stdin, Stdout: stdout, Stderr: stderr}).Execute(ctx, args, r.groups...)
}

// Run runs the words of line, followed by extraArgs verbatim, against the server at url. If url is empty, a command
// that connects fails on a timeout of zero, and so never reaches the default server.
func (r Runner) Run(t *testing.T, url, line string, extraArgs ...string) Result {
	t.Helper()
	return r.RunWithStdin(t, url, "", line, extraArgs...)
}

// RunWithStdin is Run with text on standard input.
func (r Runner) RunWithStdin(t *testing.T, url, stdin, line string, extraArgs ...string) Result {
	t.Helper()
	args := []string{"--url", url}
	if url == "" {
		args = []string{"--connect-timeout=0"}
	}
	var stdout, stderr strings.Builder
	args = append(append(args, strings.Fields(line)...), extraArgs...)
	status := r.Execute(t.Context(), args, strings.NewReader(stdin), &stdout, &stderr)
	return Result{t, line, status, stdout.String(), stderr.String()}
}

// Result is the exit status and output of one command line.
type Result struct {
	t              *testing.T
	line           string
	Status         int
	Stdout, Stderr string
}

// Expect checks the exit status, and that the output contains each of texts. A run of white space matches one space.
func (r Result) Expect(status int, texts ...string) Result {
	r.t.Helper()
	if r.Status != status {
		r.t.Fatalf("%s: status %d, expected %d\n%s%s", r.line, r.Status, status, r.Stdout, r.Stderr)
	}
	for _, text := range texts {
		if !strings.Contains(strings.Join(strings.Fields(r.Stdout+" "+r.Stderr), " "), text) {
			r.t.Errorf("%s: expected %q in\n%s%s", r.line, text, r.Stdout, r.Stderr)
		}
	}
	return r
}

// ExpectAbsent checks that the output does not contain text.
func (r Result) ExpectAbsent(text string) Result {
	r.t.Helper()
	if strings.Contains(r.Stdout+r.Stderr, text) {
		r.t.Errorf("%s: unexpected %q in\n%s%s", r.line, text, r.Stdout, r.Stderr)
	}
	return r
}

// DecodeJSON unmarshals standard output into target.
func (r Result) DecodeJSON(target any) {
	r.t.Helper()
	if err := json.Unmarshal([]byte(r.Stdout), target); err != nil {
		r.t.Fatalf("%s: %v in\n%s", r.line, err, r.Stdout)
	}
}

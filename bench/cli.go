package main

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// commandLines times whole runs of scriptctl, on a server with 100,000 limiter keys.
func (s *session) commandLines() {
	program := filepath.Join(s.TempDir(), "scriptctl")
	if output, err := exec.Command("go", "build", "-C", "..", "-o", program, "./cmd/scriptctl").CombinedOutput(); err != nil {
		s.Fatalf("building scriptctl (run the benchmarks in bench/): %v\n%s", err, output)
	}
	servers, rdb := s.liveSubjects(0).deploy()
	server, limiter, subjects := servers[0], s.sluiceLimiter(rdb, "token_bucket", 1000), subjectNames(100_000, 12)
	s.fill(len(subjects), func(ctx context.Context, i int) error { return errorOf(limiter.allow(ctx, subjects[i], 1000)) })

	header("", "p50 ms")
	for _, line := range []string{
		"version", "load", "verify", "doctor",
		"run token_bucket k , TAKE 1000 1000",
		"limit take api ada --rule 1000/s",
		"limit show api user:0000042",
		"lock run job -- true",
		"room show sale",
	} {
		var times []float64
		for range 4*s.rounds + 1 {
			started := time.Now()
			output, err := exec.Command(program, append([]string{"--url", server.URL()}, strings.Fields(line)...)...).CombinedOutput()
			if err != nil {
				s.Fatalf("scriptctl %s: %v\n%s", line, err, output)
			}
			times = append(times, microseconds(time.Since(started))/1000)
		}
		row(fmt.Sprintf("`%s`", line), fixed(percentile(times, 50), 1))
	}
}

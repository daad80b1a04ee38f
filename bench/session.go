package main

import (
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"time"
)

// A session holds the flags, and stands in for a test so that package testredis can start servers.
type session struct {
	rounds    int
	roundTime time.Duration
	only, who string
	cleanups  []func()
}

// table runs one experiment under a title, and then stops the servers and clients that it started.
func (s *session) table(title string, experiment func()) {
	if !strings.Contains(title, s.only) {
		return
	}
	fmt.Printf("### %s\n\n", title)
	experiment()
	fmt.Println()
	s.cleanUp()
}

func (s *session) must(err error) {
	if err != nil {
		s.Fatalf("%v", err)
	}
}

func (s *session) cleanUp() {
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
	s.cleanups = nil
}

func (s *session) Helper() {}

func (s *session) Cleanup(cleanup func()) { s.cleanups = append(s.cleanups, cleanup) }

func (s *session) Fatalf(format string, args ...any) {
	log.Printf(format, args...)
	s.cleanUp()
	os.Exit(1)
}

func (s *session) TempDir() string {
	dir, err := os.MkdirTemp("", "sluice-bench")
	s.must(err)
	s.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// header prints the head of a Markdown table, and row one line of it.
func header(titles ...any) {
	row(titles...)
	fmt.Println(strings.Repeat("|---", len(titles)) + "|")
}

func row(cells ...any) {
	for _, cell := range cells {
		fmt.Printf("| %v ", cell)
	}
	fmt.Println("|")
}

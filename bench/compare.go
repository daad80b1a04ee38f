package main

import (
	"fmt"
	"log"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
)

// A contender is one way to do a table's work. Sluice's own have names that start with "sluice".
type contender struct {
	name string
	op   operation
	// extra, if set, gives the cell under the table's extra title. It runs after the rounds.
	extra func() string
	// servers, if set, are the contender's own, in place of the comparison's.
	servers []*testredis.Server
}

// variant returns the client that a contender's name asks for.
func (s *session) variant(name string, rdb redis.UniversalClient) redis.UniversalClient {
	if !strings.HasSuffix(name, "on AutoPipeline") {
		return rdb
	}
	pipelined, err := rdb.AutoPipeline()
	s.must(err)
	return pipelined
}

// A comparison is one table: the contenders take turns, round after round.
type comparison struct {
	servers    []*testredis.Server
	callers    int
	contenders []contender
	extraTitle string
	// baseline, if set, names the contender against which throughput and Redis CPU are also given as ratios.
	baseline string
}

// race returns each contender's medians, by name.
func (s *session) race(c comparison) map[string]sample {
	samples, results := map[string][]sample{}, map[string]sample{}
	for round := range s.rounds + 1 {
		for _, contender := range c.contenders {
			servers := contender.servers
			if servers == nil {
				servers = c.servers
			}
			if round == 0 { // opens connections and loads scripts
				s.measureRound(servers, c.callers, s.roundTime/5, contender.op)
				continue
			}
			figures, finished := s.measureRound(servers, c.callers, s.roundTime, contender.op)
			if !finished {
				log.Printf("%s: a caller was stuck for %v, so round %d does not count", contender.name, callTimeout, round)
				continue
			}
			samples[contender.name] = append(samples[contender.name], figures)
			results[contender.name] = computeMedians(samples[contender.name])
		}
	}
	return results
}

// measureOnce runs a warm-up and one round. It serves the sweeps, which have too many cells for several rounds.
func (s *session) measureOnce(server *testredis.Server, callerCount int, op operation) sample {
	servers := []*testredis.Server{server}
	s.measureRound(servers, callerCount, s.roundTime/5, op)
	result, isFinished := s.measureRound(servers, callerCount, s.roundTime, op)
	if !isFinished {
		s.Fatalf("a caller was stuck for %v", callTimeout)
	}
	return result
}

// compare races the contenders and prints them, each with its throughput against the fastest peer's.
func (s *session) compare(c comparison) map[string]sample {
	c.contenders = s.selectContenders(c.contenders)
	results, bestPeer := s.race(c), 0.0
	for name, result := range results {
		if !strings.HasPrefix(name, "sluice") {
			bestPeer = max(bestPeer, result.perSecond)
		}
	}
	titles := []any{"", "per second", "x best peer", "p50 µs", "p99 µs", "Redis CPU µs", "Go CPU µs", "allocations"}
	baseline, hasBaseline := results[c.baseline]
	if hasBaseline {
		titles = append(titles, "x "+c.baseline, "Redis CPU x "+c.baseline)
	}
	if c.extraTitle != "" {
		titles = append(titles, c.extraTitle)
	}
	header(titles...)
	for _, contender := range c.contenders {
		r, ratio := results[contender.name], ""
		if bestPeer > 0 {
			ratio = fixed(r.perSecond/bestPeer, 2)
		}
		cells := []any{
			contender.name, fixed(r.perSecond, 0), ratio, fixed(r.p50, 0), fixed(r.p99, 0),
			fixed(r.redisCPU, 1), fixed(r.ownCPU, 1), fixed(r.allocations, 1),
		}
		if hasBaseline {
			cells = append(cells, fixed(r.perSecond/baseline.perSecond, 2), fixed(r.redisCPU/baseline.redisCPU, 2))
		}
		if c.extraTitle != "" && contender.extra != nil {
			cells = append(cells, contender.extra())
		}
		row(cells...)
	}
	return results
}

// selectContenders applies the -who flag.
func (s *session) selectContenders(contenders []contender) []contender {
	return slices.DeleteFunc(slices.Clone(contenders), func(c contender) bool { return !s.wants(c.name) })
}

func (s *session) wants(name string) bool {
	return slices.ContainsFunc(strings.Split(s.who, "|"), func(part string) bool { return strings.Contains(name, part) })
}

func fixed(value float64, decimals int) string { return fmt.Sprintf("%.*f", decimals, value) }

// Bench measures Sluice beside other libraries, on servers that it starts, and prints Markdown tables.
//
//	go run . [-rounds 5] [-time 200ms] [-only TEXT] [-who TEXT] [SUITE...]
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"runtime/pprof"
	"slices"
	"strings"
	"time"
)

// A suite prints the tables of one family.
type suite struct {
	name string
	run  func(*session)
}

var suites = []suite{
	{"limits", limitSuite},
	{"scale", scaleSuite},
	{"policy", policySuite},
	{"cache", cacheSuite},
	{"inflight", inFlightSuite},
	{"locks", lockSuite},
	{"dedupe", dedupeSuite},
	{"room", roomSuite},
	{"http", httpSuite},
	{"envoy", envoySuite},
	{"gateway", gatewaySuite},
	{"operations", operationSuite},
}

func main() {
	log.SetFlags(0)
	beLoadProcessIfAsked()
	s := new(session)
	flag.IntVar(&s.rounds, "rounds", 5, "rounds per contender; figures are medians")
	flag.DurationVar(&s.roundTime, "time", 200*time.Millisecond, "length of a round")
	flag.StringVar(&s.only, "only", "", "run only the tables whose title contains this")
	flag.StringVar(&s.who, "who", "", "run only the contenders whose name contains this, or one of a|b")
	profile := flag.String("cpuprofile", "", "write this process's CPU profile to a file")
	flag.Parse()

	var names []string
	for _, suite := range suites {
		names = append(names, suite.name)
	}
	for _, name := range flag.Args() {
		if !slices.Contains(names, name) {
			log.Fatalf("no suite is named %q; there are: %s", name, strings.Join(names, ", "))
		}
	}
	if *profile != "" {
		file, err := os.Create(*profile)
		s.must(err)
		s.must(pprof.StartCPUProfile(file))
		defer pprof.StopCPUProfile()
	}
	for _, suite := range suites {
		if flag.NArg() == 0 || slices.Contains(flag.Args(), suite.name) {
			fmt.Printf("## %s\n\n", suite.name)
			startedAt := time.Now()
			suite.run(s)
			log.Printf("%s took %v", suite.name, time.Since(startedAt).Round(time.Second))
		}
	}
}

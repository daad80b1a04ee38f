package doctorcmd

import (
	"context"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sha"
	"github.com/sluice/sluice/waitroom"
)

// grantLeastACL makes the user "app" from what doctor prints, and then applies further rules.
func grantLeastACL(t *testing.T, server *testredis.Server, prefix string, extraRules ...string) (url string) {
	t.Helper()
	rules := strings.Fields("reset on >secret " + scriptctl.Run(t, "", "doctor --acl --prefix", prefix).Expect(0).Stdout)
	if err := server.Admin.ACLSetUser(t.Context(), "app", append(rules, extraRules...)...).Err(); err != nil {
		t.Fatal(err)
	}
	return "redis://app:secret@" + server.Addr
}

// The ACL is read from the scripts' text, which works while each call spells out its command.
func TestEveryCallInAScriptNamesItsCommand(t *testing.T) {
	comments := regexp.MustCompile(`(?s)--\[\[.*?\]\]|--[^\n]*`)
	// An alias has to be named so that its calls are found too. The definition of read_key is skipped.
	alias := regexp.MustCompile(`(?m)^\s*local [\w, ]*\b` + callerPattern + ` = .*$|function read_key\(room, command, key, \.\.\.\)(?:.*\n){6}`)
	for _, script := range sha.Read().Scripts {
		source, _ := lua.Source(script.Name)
		rest := scriptCallPattern.ReplaceAllString(alias.ReplaceAllString(comments.ReplaceAllString(source, ""), ""), "")
		if match := regexp.MustCompile(callerPattern).FindStringIndex(rest); match != nil {
			t.Errorf("%s: the least ACL would miss %.80s", script.Name, rest[match[0]:])
		}
	}
}

func TestEveryFamilyRunsUnderTheLeastACL(t *testing.T) {
	t.Parallel()
	const prefix = "my {shop}*"
	t.Run("standalone", func(t *testing.T) {
		t.Parallel()
		server := testredis.Start(t)
		server.StartReplica()
		url := grantLeastACL(t, server, prefix)
		rdb := redis.NewClient(&redis.Options{Addr: server.Addr, Username: "app", Password: "secret", DB: 1, ClientName: "shop"})
		useEveryFamily(t, testredis.Wrap(t, rdb, loader.Prefix(prefix)), 1)
		expectNoDenials(t, server)
		scriptctl.Run(t, url, "load").Expect(0)
		scriptctl.Run(t, url, "doctor --prefix", prefix).Expect(0, "rights ok", "eviction unknown", "scripts ok")
		scriptctl.Run(t, url, "run token_bucket elsewhere , TAKE 1 1000").Expect(cli.ExitRedis, "NOPERM")
	})
	t.Run("cluster", func(t *testing.T) {
		t.Parallel()
		nodes, url := testredis.StartCluster(t, false), ""
		for _, master := range nodes.Masters {
			url = grantLeastACL(t, master, prefix)
		}
		options := nodes.Options()
		options.Username, options.Password, options.ClientName, options.ReadOnly = "app", "secret", "shop", true
		useEveryFamily(t, testredis.Wrap(t, redis.NewClusterClient(options), loader.Prefix(prefix)), 0)
		for _, master := range nodes.Masters {
			expectNoDenials(t, master)
		}
		for _, master := range nodes.Masters {
			scriptctl.Run(t, url, "doctor --prefix", prefix).Expect(0, master.Addr+" rights ok", "among 3 nodes")
		}
		nodes.Masters[0].Kill()
		scriptctl.Run(t, url, "doctor --prefix", prefix).Expect(cli.ExitRedis, nodes.Masters[0].Addr+" connection problem", nodes.Masters[1].Addr+" rights ok")
	})
}

// expectNoDenials also sees what the library tolerates in silence, such as a wake-up that was not published.
func expectNoDenials(t *testing.T, server *testredis.Server) {
	t.Helper()
	entries, err := server.Admin.Do(t.Context(), "acl", "log", 100).Slice()
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range entries {
		// go-redis introduces itself with CLIENT, and goes on if it may not.
		if object := cli.ParseMapReply(entry)["object"].(string); !strings.HasPrefix(object, "client") {
			t.Errorf("%s was denied", object)
		}
	}
}

func useEveryFamily(t *testing.T, client *loader.Client, replicas int) {
	t.Helper()
	ctx := t.Context()
	must := func(_ any, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}

	var charges []ratelimit.Charge
	for _, rule := range []string{"9/h", "leaky bucket 9/h", "fixed window 9/h", "sliding log 9/h", "sliding counter 9/h", "9/day in UTC"} {
		parsed, err := ratelimit.ParseRule(rule)
		must(parsed, err)
		limiter, err := ratelimit.New(client, "api", parsed)
		must(limiter, err)
		limiter = limiter.InGroup("org")
		must(limiter.Allow(ctx, "ada"))
		taken, err := limiter.Allow(ctx, "ada")
		if must(taken, err); !strings.HasPrefix(rule, "leaky") {
			must(limiter.Refund(ctx, taken))
		}
		must(nil, limiter.Reset(ctx, "ada"))
		charges = append(charges, limiter.Charge("ada", 1))
	}
	reservation, err := ratelimit.Reserve(ctx, charges...)
	must(reservation, err)
	must(nil, reservation.Settle(ctx, 0, 1, 2, 0, 1, 2))

	withPolicy, err := ratelimit.New(client, "login", ratelimit.FixedWindow(1, time.Hour), ratelimit.StoredPolicy(), ratelimit.Ban(1, time.Hour, time.Hour, time.Hour))
	must(withPolicy, err)
	for range 3 {
		must(withPolicy.Allow(ctx, "ada"))
	}
	inFlight, err := ratelimit.New(client, "exports", ratelimit.InFlight(1))
	must(inFlight, err)
	slot, err := inFlight.Allow(ctx, "ada")
	must(slot, err)
	must(nil, slot.Done(ctx))

	var options []lock.Option
	if replicas > 0 {
		options = append(options, lock.Replicas(replicas, 2*time.Second))
	}
	held, err := lock.NewMutex(client, "goal", options...).Lock(ctx)
	must(held, err)
	must(nil, held.Renew(ctx))
	read := make(chan error)
	go func() { read <- lock.NewRWMutex(client, "goal").RDo(ctx, func(context.Context) error { return nil }) }()
	testredis.WaitUntil(t, "the reader waits", func() bool {
		status, _ := lock.Inspect(ctx, client, "goal")
		return len(status.Waiters) == 1
	})
	must(nil, held.Unlock(ctx))
	must(nil, <-read)
	semaphore := lock.NewSemaphore(client, "exports", 3)
	must(semaphore.Acquire(ctx, 2))
	must(nil, semaphore.Resize(ctx, 5))
	must(lock.Break(ctx, client, "exports"))

	guard, err := dedupe.New(client, "orders")
	must(guard, err)
	for range 2 {
		must(guard.Do(ctx, "17", nil, func(context.Context) ([]byte, error) { return []byte("done"), nil }))
	}
	claim, err := guard.Claim(ctx, "18", nil)
	must(claim, err)
	must(nil, claim.Release(ctx))
	must(guard.Once(ctx, time.Hour, func(context.Context, time.Time) error { return nil }))

	room, err := waitroom.New(client, "tickets", waitroom.Config{Capacity: 1, Rate: 100})
	must(room, err)
	for _, visitor := range []string{"ada", "bob", "cy", "di"} {
		must(room.Join(ctx, visitor))
	}
	must(nil, room.Leave(ctx, "cy"))
	must(nil, room.Leave(ctx, "ada"))
	must(room.Join(ctx, "bob"))
	operator, err := waitroom.NewOperator(client, "tickets")
	must(operator, err)
	must(operator.Admit(ctx, "di"))
	must(operator.SetCapacity(ctx, 2))
	for _, change := range []func(context.Context) (waitroom.Status, error){
		operator.UnsetCapacity, operator.Pause, operator.CloseAndPurge, operator.Resume, operator.Reset, operator.Delete,
	} {
		must(change(ctx))
	}
}

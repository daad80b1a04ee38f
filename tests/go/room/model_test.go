package room

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/waitroom"
)

// A model is a room in which nobody goes discardLogs, written as plainly as can be.
type model struct {
	capacity int
	queue    []string
	offered  map[string]bool
	ends     map[string]int64
}

const modelSessionMs = 500

func (m *model) fill(now int64) {
	for visitor, end := range m.ends {
		if end <= now {
			delete(m.ends, visitor)
		}
	}
	for len(m.queue) > 0 && len(m.ends)+len(m.offered) < m.capacity {
		m.offered[m.queue[0]], m.queue = true, m.queue[1:]
	}
}

func (m *model) join(visitor string, now int64) (waitroom.State, int) {
	if m.ends[visitor] <= now && !m.offered[visitor] && !slices.Contains(m.queue, visitor) {
		m.queue = append(m.queue, visitor)
	}
	m.fill(now)
	if m.offered[visitor] {
		delete(m.offered, visitor)
		m.ends[visitor] = now + modelSessionMs
	}
	if m.ends[visitor] > now {
		return waitroom.Admitted, 0
	}
	return waitroom.Waiting, slices.Index(m.queue, visitor) + 1
}

func (m *model) leave(visitor string, now int64) {
	m.queue = slices.DeleteFunc(m.queue, func(other string) bool { return other == visitor })
	delete(m.offered, visitor)
	delete(m.ends, visitor)
	m.fill(now)
}

func TestRandomTrafficAgreesWithAPlainModel(t *testing.T) {
	t.Parallel()
	client, keys := testredis.Start(t).Client(), must(waitroom.Keys("sluice", "tickets"))
	random, now := rand.New(rand.NewPCG(1, 2)), epochMs
	m := model{capacity: 4, offered: map[string]bool{}, ends: map[string]int64{}}
	for step := range 5000 {
		now += random.Int64N(40)
		from := random.IntN(30)
		if random.IntN(5) == 0 {
			callInBatches(client, from, from+1, "LEAVE", "-", "NOW", now)
			m.leave(formatVisitor(from), now)
		} else {
			states, positions := callInBatches(client, from, from+1+random.IntN(4),
				"JOIN", "-", m.capacity, "SESSION", modelSessionMs, "CLAIM", 3_600_000, "NOW", now)
			for i := range states {
				if state, position := m.join(formatVisitor(from+i), now); state != states[i] || position != positions[i] {
					t.Fatalf("step %d: %s is %v at %d, expected %v at %d", step, formatVisitor(from+i), states[i], positions[i], state, position)
				}
			}
		}
		status := must(client.Call(t.Context(), "waiting_room", keys, "SHOW", "NOW", now))
		if int(status.Int(1)) != len(m.ends) || int(status.Int(2)) != len(m.offered) || int(status.Int(3)) != len(m.queue) {
			t.Fatalf("step %d: the counts are %d, %d, %d; expected %+v", step, status.Int(1), status.Int(2), status.Int(3), m)
		}
	}
}

// buildRandomCall makes one random call, in a room where visitors do stop polling and operators step in.
func buildRandomCall(random *rand.Rand, now int64) []any {
	visitor := formatVisitor(random.IntN(25))
	switch roll := random.IntN(100); {
	case roll < 15:
		return []any{"LEAVE", visitor, "NOW", now}
	case roll < 17:
		return []any{"PAUSE", "NOW", now}
	case roll < 27:
		return []any{"RESUME", "NOW", now}
	}
	return []any{
		"JOIN", visitor, 3, "SESSION", 900, "LONGEST", 2000, "CLAIM", 300, "AWAY", 1500, "PASS", 100,
		"RATE", 5, "PERIOD", 700, "OPENS", epochMs + 1500, "NOW", now,
	}
}

func TestCapacityHoldsAndNothingLeaksWhileVisitorsComeAndGo(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client, keys := server.Client(), must(waitroom.Keys("sluice", "tickets"))
	random, now := rand.New(rand.NewPCG(3, 4)), epochMs
	mayEnterUntil, passEnds, admissions := map[any]int64{}, map[any]int64{}, 0
	for step := range 6000 {
		now += random.Int64N(60)
		call := buildRandomCall(random, now)
		reply := must(client.Call(t.Context(), "waiting_room", keys, call...))
		if visitor := call[1]; call[0] == "LEAVE" {
			mayEnterUntil[visitor] = min(mayEnterUntil[visitor], passEnds[visitor])
		} else if call[0] == "JOIN" && waitroom.State(reply.Int(0)) == waitroom.Admitted {
			mayEnterUntil[visitor], passEnds[visitor] = now+reply.Int(4), now+100
			admissions++
		}
		inside := 0
		for _, until := range mayEnterUntil {
			if until > now {
				inside++
			}
		}
		if inside > 3 {
			t.Fatalf("step %d: %d are inside", step, inside)
		}
	}
	for range 30 {
		now += 300
		must(client.Call(t.Context(), "waiting_room", keys, "CHECK", "nobody", 3, "CLAIM", 300, "AWAY", 1500, "NOW", now))
	}
	status := must(client.Call(t.Context(), "waiting_room", keys, "SHOW", "NOW", now))
	if left := status.Int(1) + status.Int(2) + status.Int(3) + server.Admin.Exists(t.Context(), keys[3:6]...).Val(); left != 0 || admissions < 200 {
		t.Errorf("%d things are left after %d admissions", left, admissions)
	}
	for _, roster := range keys[6:] {
		if fields := server.Admin.HLen(t.Context(), roster).Val(); fields > 1 {
			t.Errorf("%s still has records", roster)
		}
	}
}

func TestCorruptStateGetsBadStateOrAReply(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	ctx, client, keys := t.Context(), server.Client(), must(waitroom.Keys("sluice", "tickets"))
	random, refusals := rand.New(rand.NewPCG(5, 6)), 0
	corruptValue := func(value string) string {
		bytes := []byte(value)
		if random.IntN(6) == 0 || len(bytes) == 0 {
			return value[:random.IntN(len(value)+1)]
		}
		bytes[random.IntN(len(bytes))] = byte(random.IntN(256) * random.IntN(2))
		return string(bytes)
	}
	for round := range 150 {
		must(server.Admin.FlushAll(ctx).Result())
		now := epochMs
		for step := range 60 {
			now += random.Int64N(150)
			if _, err := client.Call(ctx, "waiting_room", keys, buildRandomCall(random, now)...); errors.Is(err, loader.ErrBadState) {
				refusals++
				break
			} else if err != nil {
				t.Fatalf("round %d: %v", round, err)
			}
			if step < 25 || step%3 != 0 {
				continue
			}
			switch key := keys[max(1, random.IntN(14)-4)]; server.Admin.Type(ctx, key).Val() {
			case "hash":
				fields := server.Admin.HKeys(ctx, key).Val()
				slices.Sort(fields)
				field := fields[random.IntN(len(fields))]
				server.Admin.HSet(ctx, key, field, corruptValue(server.Admin.HGet(ctx, key, field).Val()))
			case "zset":
				member := server.Admin.ZPopMin(ctx, key).Val()[0]
				member.Member = corruptValue(member.Member.(string))
				server.Admin.ZAdd(ctx, key, member)
			}
		}
	}
	if refusals == 0 {
		t.Error("no corruption was noticed")
	}
}

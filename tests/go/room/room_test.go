// Package room tests the waiting room through its public package.
package room

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
	"github.com/sluice/sluice/sluicetest"
	"github.com/sluice/sluice/waitroom"
)

// must is for calls that only a broken test could make fail.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newRoom(client *loader.Client, config waitroom.Config) *waitroom.Room {
	return must(waitroom.New(client, "tickets", config))
}

func formatVisitor(number int) string { return fmt.Sprint("visitor", number) }

func expectJoin(t *testing.T, room *waitroom.Room, visitor string, state waitroom.State, position int) waitroom.Ticket {
	t.Helper()
	ticket, err := room.Join(t.Context(), visitor)
	if err != nil || ticket.State != state || ticket.Position != position {
		t.Fatalf("%s: got %+v, %v; expected %v at %d", visitor, ticket, err, state, position)
	}
	return ticket
}

func leaveRoom(t *testing.T, room *waitroom.Room, visitor string) {
	t.Helper()
	if err := room.Leave(t.Context(), visitor); err != nil {
		t.Fatal(err)
	}
}

// callInBatches has visitors from and up to to call the script, 128 at a time, and returns each one's state and position.
func callInBatches(client *loader.Client, from, to int, arguments ...any) (states []waitroom.State, positions []int) {
	for ; from < to; from += 128 {
		count := min(128, to-from)
		words := slices.Concat(arguments, []any{"ITEMS", count, "EACH", "VISITOR"})
		for i := range count {
			words = append(words, formatVisitor(from+i))
		}
		reply := must(client.Call(context.Background(), "waiting_room", must(waitroom.Keys("sluice", "tickets")), words...))
		for field := 0; field+1 < reply.Len(); field += reply.Len() / count {
			states, positions = append(states, waitroom.State(reply.Int(field))), append(positions, int(reply.Int(field+1)))
		}
	}
	return states, positions
}

const epochMs = int64(1_800_000_000_000)

func TestTenThousandAreAdmittedInOrderOfArrival(t *testing.T) {
	t.Parallel()
	const capacity, visitors = 10, 10_000
	client := testredis.Start(t).Client()
	room := newRoom(client, waitroom.Config{Capacity: capacity, ClaimWindow: time.Hour})
	join := []any{"JOIN", "-", capacity, "CLAIM", 3_600_000}
	callInBatches(client, 0, visitors-1000, join...) // 128 in each millisecond
	for i := visitors - 1000; i < visitors; i++ {
		expectJoin(t, room, formatVisitor(i), waitroom.Waiting, i-capacity+1)
	}
	_, positions := callInBatches(client, 0, visitors, join...)
	for i, position := range positions {
		if position != max(0, i-capacity+1) {
			t.Fatalf("%s is at %d", formatVisitor(i), position)
		}
	}
	for next := capacity; next < visitors; next += capacity {
		callInBatches(client, next-capacity, next, "LEAVE", "-")
		expectJoin(t, room, formatVisitor(next+capacity), waitroom.Waiting, 1) // asking first is of no use
		states, _ := callInBatches(client, next, next+capacity, join...)
		if slices.ContainsFunc(states, func(state waitroom.State) bool { return state != waitroom.Admitted }) {
			t.Fatalf("from %s on: %v", formatVisitor(next), states)
		}
	}
}

func TestEightServersNeverOverfill(t *testing.T) {
	t.Parallel()
	const capacity, visitors = 100, 400
	server := testredis.Start(t)
	var rooms []*waitroom.Room
	for range 8 {
		rooms = append(rooms, newRoom(server.Client(), waitroom.Config{Capacity: capacity}))
	}
	var inside atomic.Int64
	var joined, done sync.WaitGroup
	mayLeave := make(chan struct{})
	joined.Add(visitors)
	for i := range visitors {
		done.Go(func() {
			for attempt, visits := 0, 0; visits < 3; attempt++ {
				room := rooms[(i+attempt)%len(rooms)]
				admitted := must(room.Join(t.Context(), formatVisitor(i))).State == waitroom.Admitted
				if admitted && inside.Add(1) > capacity {
					t.Error("more are inside than the capacity")
				}
				if attempt == 0 {
					joined.Done()
					<-mayLeave
				}
				if admitted {
					inside.Add(-1)
					visits++
					must(room.Remove(t.Context(), formatVisitor(i)))
				}
			}
		})
	}
	joined.Wait()
	if inside.Load() != capacity {
		t.Errorf("%d got in at first", inside.Load())
	}
	close(mayLeave)
	done.Wait()
	if status := must(rooms[0].Status(t.Context())); status.Inside+status.Offered+status.Waiting != 0 {
		t.Errorf("at the end: %+v", status)
	}
}

func TestOneCallGetsPastThousandsWhoLeftLongAgo(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	start := time.Now().Add(-5 * time.Minute).UnixMilli()
	callInBatches(client, 0, 5000, "JOIN", "-", 1, "NOW", start)
	for step := range int64(5) {
		callInBatches(client, 0, 1, "JOIN", "-", 1, "NOW", start+step*20_000)
	}
	room := newRoom(client, waitroom.Config{Capacity: 1})
	expectJoin(t, room, "present", waitroom.Waiting, 5000)
	leaveRoom(t, room, formatVisitor(0))
	expectJoin(t, room, "present", waitroom.Admitted, 0)
	if ticket := expectJoin(t, room, formatVisitor(4000), waitroom.Waiting, 1); ticket.Notice != waitroom.MissedTurn {
		t.Errorf("got %+v", ticket)
	}
}

func TestNoKeyGrowsAMemberPerVisitor(t *testing.T) {
	t.Parallel()
	const sessions, waiters = 12_000, 12_000
	server := testredis.Start(t)
	client, keys := server.Client(), must(waitroom.Keys("sluice", "tickets"))
	for i := 0; i < sessions; i += 3 {
		callInBatches(client, i, i+3, "JOIN", "-", sessions, "NOW", epochMs+int64(i))
	}
	now := epochMs + sessions
	callInBatches(client, sessions, sessions+waiters, "JOIN", "-", sessions, "NOW", now)
	callInBatches(client, sessions, sessions+waiters-2, "LEAVE", "-", "NOW", now)
	for key, maxMembers := range map[string]int64{keys[2]: 8192, keys[5]: 2000} {
		if members := server.Admin.ZCard(t.Context(), key).Val(); members == 0 || members > maxMembers {
			t.Errorf("%s has %d members", key, members)
		}
	}
	if _, positions := callInBatches(client, sessions+waiters-1, sessions+waiters, "JOIN", "-", sessions, "NOW", now); positions[0] != 2 {
		t.Errorf("the last of two is at %d", positions[0])
	}
	// Every slot comes back, though most sessions share their end with others.
	if inside := must(client.Call(t.Context(), "waiting_room", keys, "SHOW", "NOW", now+603_000)).Int(1); inside != 0 {
		t.Errorf("%d are still inside", inside)
	}
}

func TestEveryOrderOfEarlyArrivalsIsEquallyLikely(t *testing.T) {
	t.Parallel()
	const draws = 2400
	client, keys := testredis.Start(t).Client(), must(waitroom.Keys("sluice", "tickets"))
	orders := map[string]float64{}
	for i := range int64(draws) {
		callInBatches(client, 0, 4, "JOIN", "-", 1, "OPENS", epochMs+i+1, "NOW", epochMs+i)
		_, positions := callInBatches(client, 0, 4, "JOIN", "-", 1, "OPENS", epochMs+i+1, "NOW", epochMs+i+1)
		orders[fmt.Sprint(positions)]++
		must(client.Call(t.Context(), "waiting_room", keys, "DELETE"))
	}
	chiSquared := 0.0
	for _, count := range orders {
		chiSquared += (count - draws/24) * (count - draws/24) / (draws / 24)
	}
	if len(orders) != 24 || chiSquared > 50 { // under NOW the draws are the same on every run
		t.Errorf("chi-squared is %.1f over %v", chiSquared, orders)
	}
}

func TestAResentJoinKeepsItsPosition(t *testing.T) {
	t.Parallel()
	proxy := testredis.Start(t).StartProxy()
	room := newRoom(proxy.Client(), waitroom.Config{Capacity: 2})
	expectJoin(t, room, "first", waitroom.Admitted, 0)
	proxy.LoseReply("second")
	expectJoin(t, room, "second", waitroom.Admitted, 0)
	proxy.LoseReply("third")
	expectJoin(t, room, "third", waitroom.Waiting, 1)
	proxy.LoseReply("first")
	leaveRoom(t, room, "first")
	if status := must(room.Status(t.Context())); status.Inside != 1 || status.Offered != 1 || status.Waiting != 0 {
		t.Errorf("got %+v", status)
	}
}

func TestOverMaxmemoryNobodyJoinsAndTheQueueStillDrains(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	room := newRoom(server.Client(), waitroom.Config{Capacity: 1})
	expectJoin(t, room, "a", waitroom.Admitted, 0)
	expectJoin(t, room, "b", waitroom.Waiting, 1)
	must(server.Admin.ConfigSet(t.Context(), "maxmemory", "1").Result())
	for _, refusing := range []*waitroom.Room{room, must(waitroom.New(server.Client(), "other", waitroom.Config{Capacity: 1}))} {
		if _, err := refusing.Join(t.Context(), "c"); err == nil || !strings.Contains(err.Error(), "OOM") {
			t.Errorf("got %v", err)
		}
	}
	leaveRoom(t, room, "a")
	if ticket := must(room.Check(t.Context(), "b")); ticket.State != waitroom.Admitted {
		t.Errorf("got %+v", ticket)
	}
	if status := must(room.Pause(t.Context())); status.Waiting != 0 {
		t.Errorf("got %+v", status)
	}
	must(room.Delete(t.Context()))
	if keys := server.Admin.Keys(t.Context(), "*").Val(); len(keys) != 0 {
		t.Errorf("left: %v", keys)
	}
}

func TestRoomsWithAwkwardNamesStayApartOnACluster(t *testing.T) {
	t.Parallel()
	client := testredis.StartCluster(t, false).Client()
	for _, roomName := range []string{"a", "{a}", "a}:line", "}{", "%7Ba%7D"} {
		room := must(waitroom.New(client, roomName, waitroom.Config{Capacity: 1}))
		expectJoin(t, room, "\x00{x}", waitroom.Admitted, 0)
		expectJoin(t, room, "EACH", waitroom.Waiting, 1)
	}
}

func TestAnOperatorsChangeOutlastsRestartsAndDeployments(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	operator := must(waitroom.NewOperator(server.Client(), "tickets"))
	must(operator.SetCapacity(t.Context(), 1))
	deployed := newRoom(server.Client(), waitroom.Config{Capacity: 9, Rate: 7})
	if status := must(deployed.Status(t.Context())); status.Capacity != 1 || status.Rate != 7 || status.Configured.Capacity != 9 {
		t.Errorf("before any visitor: %+v", status)
	}
	expectJoin(t, deployed, "a", waitroom.Admitted, 0)
	expectJoin(t, deployed, "b", waitroom.Waiting, 1)
	if status := must(operator.UnsetCapacity(t.Context())); status.Capacity != 9 || status.CapacityIsSet {
		t.Errorf("got %+v", status)
	}
	expectJoin(t, deployed, "b", waitroom.Admitted, 0)
	if _, err := operator.SetCapacity(t.Context(), 0); !errors.Is(err, loader.ErrBadArgument) {
		t.Errorf("got %v", err)
	}
}

func TestWaitPollsUntilTheTurnComes(t *testing.T) {
	t.Parallel()
	events := make(chan observe.Event, 1000)
	server := sluicetest.New(t, loader.Observer(func(event observe.Event) {
		if event.Family == "room" {
			events <- event
		}
	}))
	room := newRoom(server.Client, waitroom.Config{Capacity: 1})
	expectJoin(t, room, "a", waitroom.Admitted, 0)
	admitted := make(chan waitroom.Ticket, 1)
	go func() { admitted <- must(room.Wait(t.Context(), "b")) }()
	if first, second := <-events, <-events; first.Outcome != observe.Allowed || second.Outcome != "waiting" || second.Name != "tickets" {
		t.Errorf("got %+v and %+v", first, second)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := room.Leave(ended, "a"); err != nil {
		t.Fatal(err)
	}
	testredis.WaitUntil(t, "Wait returns", func() bool {
		server.Advance(time.Second)
		return len(admitted) > 0
	})
	if ticket := <-admitted; ticket.State != waitroom.Admitted {
		t.Errorf("got %+v", ticket)
	}
}

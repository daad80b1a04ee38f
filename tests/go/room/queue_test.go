package room

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
	"github.com/sluice/sluice/waitroom"
)

func TestPositionsAreExactAfterAnyNumberOfLeavers(t *testing.T) {
	t.Parallel()
	const leavers, behind = 40_000, 3000
	client := testredis.Start(t).Client()
	join := []any{"JOIN", "-", 1, "NOW", epochMs}
	callInBatches(client, 0, 1+leavers+behind, join...)
	callInBatches(client, 1, 1+leavers, "LEAVE", "-", "NOW", epochMs)
	callInBatches(client, leavers+1001, leavers+1101, "LEAVE", "-", "NOW", epochMs)
	_, positions := callInBatches(client, leavers+1, leavers+1001, join...)
	_, laterPositions := callInBatches(client, leavers+1101, 1+leavers+behind, join...)
	for index, position := range slices.Concat(positions, laterPositions) {
		if position != index+1 {
			t.Fatalf("position %d, expected %d", position, index+1)
		}
	}
	// The head now advances through the gaps, 128 in each call.
	callInBatches(client, 0, 1, "LEAVE", "-", "NOW", epochMs)
	for range leavers/128 - 1 {
		if _, positions := callInBatches(client, leavers+2, leavers+3, join...); positions[0] != 2 {
			t.Fatalf("position %d, expected 2", positions[0])
		}
	}
}

func TestTheShuffleMovesGapsBeyondTheSortedSet(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	callInBatches(client, 0, 9000, "JOIN", "-", 1, "OPENS", epochMs+1, "NOW", epochMs)
	callInBatches(client, 100, 9000, "LEAVE", "-", "NOW", epochMs)
	callInBatches(client, 100, 500, "JOIN", "-", 1, "OPENS", epochMs+1, "NOW", epochMs)
	must(client.Call(t.Context(), "waiting_room", must(waitroom.Keys("sluice", "tickets")), "PAUSE", "NOW", epochMs))
	_, positions := callInBatches(client, 0, 500, "CHECK", "-", 1, "NOW", epochMs+1)
	for index, position := range slices.Sorted(slices.Values(positions)) {
		if position != index+1 {
			t.Fatalf("position %d, expected %d", position, index+1)
		}
	}
}

func TestANewcomerToAnAbandonedQueueWaitsOneClaimWindow(t *testing.T) {
	t.Parallel()
	client, keys := testredis.Start(t).Client(), must(waitroom.Keys("sluice", "tickets"))
	for _, abandoned := range []int{3, 9, 300} {
		for _, idleMs := range []int64{23_000, 60_000, 400_000, 1_800_000} {
			must(client.Call(t.Context(), "waiting_room", keys, "DELETE"))
			callInBatches(client, 0, abandoned, "JOIN", "-", 1, "SESSION", 5000, "NOW", epochMs)
			waitedMs := int64(0)
			for {
				reply := must(client.Call(t.Context(), "waiting_room", keys, "JOIN", "new", 1, "SESSION", 5000, "NOW", epochMs+idleMs+waitedMs))
				if waitroom.State(reply.Int(0)) == waitroom.Admitted {
					break
				}
				if waitedMs += reply.Int(3); waitedMs > 20_000 {
					t.Fatalf("%d abandoned, idle for %d ms: the wait is %d ms", abandoned, idleMs, waitedMs)
				}
			}
		}
	}
}

// A delayedConn delivers each JOIN late, as a slow network path does.
type delayedConn struct {
	net.Conn
	isSent, isDelivered chan struct{}
}

func (c delayedConn) Write(data []byte) (int, error) {
	if !bytes.Contains(data, []byte("\r\nJOIN\r\n")) {
		return c.Conn.Write(data)
	}
	c.isSent <- struct{}{}
	time.Sleep(100 * time.Millisecond)
	defer func() { c.isDelivered <- struct{}{} }()
	return c.Conn.Write(data)
}

func TestLeaveDoesNotOvertakeACancelledJoin(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	must(newRoom(server.Client(), singleSlot).Check(t.Context(), "loads the script"))
	options, isSent, isDelivered := server.Options(), make(chan struct{}, 1), make(chan struct{}, 1)
	dial := redis.NewDialer(server.Options())
	options.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		return delayedConn{conn, isSent, isDelivered}, err
	}
	room := newRoom(testredis.Wrap(t, redis.NewClient(options)), singleSlot)
	for index := range 5 {
		ctx, cancel := context.WithCancel(t.Context())
		go func() { _, _ = room.Join(ctx, formatVisitor(index)) }()
		<-isSent
		cancel()
		leaveRoom(t, room, formatVisitor(index))
		<-isDelivered
	}
	if status := must(room.Status(t.Context())); status.Inside+status.Offered+status.Waiting != 0 {
		t.Errorf("got %+v", status)
	}
}

func TestWaitEndsWhenTheClientCloses(t *testing.T) {
	t.Parallel()
	client := sluicetest.New(t).Client
	room := newRoom(client, singleSlot)
	expectJoin(t, room, "first", waitroom.Admitted, 0)
	failed := make(chan error)
	go func() {
		_, err := room.Wait(t.Context(), "second")
		failed <- err
	}()
	testredis.WaitUntil(t, "the visitor waits", func() bool { return must(room.Status(t.Context())).Waiting == 1 })
	_ = client.Close()
	if err := <-failed; !errors.Is(err, loader.ErrClosed) { // the clock stands still, so no poll is due
		t.Errorf("got %v", err)
	}
}

func TestARingIsRefused(t *testing.T) {
	t.Parallel()
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": testredis.Start(t).Addr}})
	if _, err := waitroom.New(testredis.Wrap(t, ring), "tickets", singleSlot); !errors.Is(err, loader.ErrBadArgument) {
		t.Errorf("got %v", err)
	}
}

// One room gets every call through the version 1 script. The other starts with that script, continues with today's,
// and then alternates, as in a rolling deployment.
func TestVersion1StateContinuesWithTheSameReplies(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testredis.Start(t)
	client, version1 := server.Client(), redis.NewScript(testredis.ReadVersion1Script(t, "waiting_room"))
	referenceKeys, keys := must(waitroom.Keys("sluice", "reference")), must(waitroom.Keys("sluice", "tickets"))
	random, now := rand.New(rand.NewPCG(7, 8)), epochMs
	for step := range 3000 {
		now += random.Int64N(60)
		call := buildRandomCall(random, now)
		if call[0] == "JOIN" && random.IntN(2) == 0 {
			call = append(call, "ITEMS", 6, "EACH", "VISITOR")
			for range 6 {
				call = append(call, formatVisitor(random.IntN(40)))
			}
		}
		expected := must(version1.Run(ctx, server.Admin, referenceKeys, call...).Int64Slice())
		var actual []int64
		if step < 300 || step > 2000 && random.IntN(2) == 0 {
			actual = must(version1.Run(ctx, server.Admin, keys, call...).Int64Slice())
		} else {
			reply := must(client.Call(ctx, "waiting_room", keys, call...))
			for index := range reply.Len() {
				actual = append(actual, reply.Int(index))
			}
		}
		if !slices.Equal(actual, expected) {
			t.Fatalf("step %d, %v: got %v, expected %v", step, call, actual, expected)
		}
	}
}

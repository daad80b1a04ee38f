package democmd

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/waitroom"
)

const (
	roomDemoCapacity = 2
	roomDemoSessionS = 12
	roomDemoClaimS   = 4
	roomDemoSeconds  = 56
)

// A visitorScript arrives at some second, and polls every second unless they are away.
type visitorScript struct {
	name                               string
	arrivesAt, absentFrom, absentUntil int // does not poll in [absentFrom, absentUntil)
	leavesAfter                        int // seconds inside, or 0 to stay for the session
	caption                            string
}

var visitorScripts = []visitorScript{
	{name: "ada", arrivesAt: 0, leavesAfter: 7, caption: "leaves early"},
	{name: "bo", arrivesAt: 1},
	{name: "cy", arrivesAt: 2},
	{name: "dee", arrivesAt: 3, absentFrom: 12, absentUntil: roomDemoSeconds, caption: "closes the tab just before their turn"},
	{name: "eli", arrivesAt: 4, absentFrom: 6, absentUntil: 26, caption: "sleeps through their turn, and is next"},
	{name: "fay", arrivesAt: 5},
	{name: "gus", arrivesAt: 6},
	{name: "hal", arrivesAt: 7},
	{name: "ivy", arrivesAt: 8},
}

// playRoom runs on a simulated clock, which only the script takes, so it does without package waitroom's Room.
func playRoom(ctx context.Context, out io.Writer, client *loader.Client) (err error) {
	keys, err := waitroom.Keys((*core.Client)(client).GetPrefix(), "tickets")
	if err != nil {
		return err
	}
	rows, secondsInside := make([]string, len(visitorScripts)), make([]int, len(visitorScripts))
	var totals strings.Builder
	for second := range roomDemoSeconds {
		now, inside := demoEpochMs+int64(second)*1000, 0
		for i, visitor := range visitorScripts {
			operation, cell := []any{"JOIN", visitor.name, roomDemoCapacity, "SESSION", roomDemoSessionS * 1000, "CLAIM", roomDemoClaimS * 1000}, " "
			switch {
			case second < visitor.arrivesAt || secondsInside[i] == roomDemoSessionS:
			case second >= visitor.absentFrom && second < visitor.absentUntil:
				cell = "·"
			case visitor.leavesAfter > 0 && secondsInside[i] == visitor.leavesAfter:
				secondsInside[i] = roomDemoSessionS
				_, err = client.Call(ctx, "waiting_room", keys, "LEAVE", visitor.name, "NOW", now)
			default:
				var reply loader.Reply
				if reply, err = client.Call(ctx, "waiting_room", keys, append(operation, "NOW", now)...); err != nil {
					break
				}
				if cell = fmt.Sprint(reply.Int(1)); waitroom.State(reply.Int(0)) == waitroom.Admitted {
					cell, secondsInside[i], inside = "█", secondsInside[i]+1, inside+1
				}
			}
			if err != nil {
				return err
			}
			rows[i] += cell
		}
		fmt.Fprint(&totals, inside)
	}
	fmt.Fprintf(out, "A waiting room for %d, with sessions of %d s and %d s to claim a slot. A column is a second.\n",
		roomDemoCapacity, roomDemoSessionS, roomDemoClaimS)
	fmt.Fprint(out, "A digit is a queue position, █ is inside, and · is not polling.\n\n")
	for i, visitor := range visitorScripts {
		fmt.Fprintln(out, strings.TrimRight(fmt.Sprintf("%-8s%s  %s", visitor.name, rows[i], visitor.caption), " "))
	}
	fmt.Fprintf(out, "%-8s%s\n", "inside", totals.String())
	_, err = client.Call(ctx, "waiting_room", keys, "DELETE")
	return err
}

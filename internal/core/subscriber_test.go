package core_test

import (
	"testing"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/testredis"
)

type recorder chan core.Message

func (r recorder) HandleMessage(message core.Message) { r <- message }

func (r recorder) expect(t *testing.T, expected core.Message) {
	t.Helper()
	select {
	case got := <-r:
		if got != expected {
			t.Fatalf("heard %v, expected %v", got, expected)
		}
	case <-time.After(30 * time.Second):
		t.Fatalf("did not hear %v", expected)
	}
}

func TestSilentConnectionIsReplaced(t *testing.T) {
	server := testredis.Start(t)
	proxy := server.StartProxy()
	hub, heard := (*core.Client)(proxy.Client()).GetSubscriber(), make(recorder, 16)
	hub.AddListener("my token", heard)
	heard.expect(t, core.Message{Kind: core.MessageRetry})

	proxy.Freeze()
	heard.expect(t, core.Message{Kind: core.MessageRetry})
	if hub.IsLive() {
		t.Fatal("a silent connection counts as live")
	}
	proxy.Thaw()
	heard.expect(t, core.Message{Kind: core.MessageRetry})

	for _, payload := range []string{"GRANTED 1 another", "GRANTED x my token", "", "GRANTED 7 my token"} {
		server.Admin.Publish(t.Context(), hub.Channel, payload)
	}
	heard.expect(t, core.Message{Kind: core.MessageGranted, FencingToken: 7})
}

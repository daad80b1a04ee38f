package browser

import (
	"fmt"
	"html"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/waitroom"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A shop is a site behind a room. Its pages name their own URL.
type shop struct {
	*waitroom.Room
	url    string
	served atomic.Int64
}

func openShop(t *testing.T, title string, config waitroom.Config) *shop {
	s := &shop{Room: must(waitroom.New(testredis.Start(t).Client(), "tickets", config))}
	guard := must(waitroom.Middleware(s.Room, waitroom.Options{
		Secrets: [][]byte{[]byte(strings.Repeat("s", 32))}, Title: title, Timeout: 30 * time.Second,
	}))
	server := httptest.NewServer(guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.served.Add(1)
		fmt.Fprintf(w, `<!doctype html><link rel="icon" href="data:,"><h1>%s</h1>`, html.EscapeString(r.URL.RequestURI()))
	})))
	t.Cleanup(server.Close)
	s.url = server.URL
	return s
}

func TestVisitorsWaitInTurnAndAreTakenToTheirOwnURLs(t *testing.T) {
	t.Parallel()
	const title = `<img src=x onerror="document.body.remove()"> & co`
	ctx, s := t.Context(), openShop(t, title, waitroom.Config{Capacity: 1, ClaimWindow: 8 * time.Second})
	ada, bo, cy := newPhone(t), newPhone(t), newPhone(t)
	must(s.Join(ctx, "first"))

	ada.runActions(chromedp.Navigate(s.url + "/seats?row=7&q=%3Cb%3E#map"))
	ada.waitForText("#position", "1")
	ada.waitForText(".title", title)
	ada.waitForValue("document.cookie", "")
	ada.waitForValue("document.documentElement.scrollWidth", fmt.Sprint(phoneWidth))
	ada.waitForValue("getComputedStyle(document.body).display", "grid") // the policy lets the page's own style through
	ada.waitForValue(`performance.getEntriesByType("resource").filter(r => r.initiatorType != "fetch").length`, "0")

	must(chromedp.Call(bo.ctx, emulation.SetScriptExecutionDisabled, emulation.SetScriptExecutionDisabledParams{Value: true}))
	bo.runActions(chromedp.Navigate(s.url + "/without-script"))
	bo.waitForText("#position", "2")

	cy.runActions(chromedp.Navigate(s.url+"/last"), chromedp.Reload())
	cy.waitForText("#position", "3")
	secondTab := cy.newTab()
	secondTab.runActions(chromedp.Navigate(s.url + "/tab"))
	secondTab.waitForText("#position", "3")

	must(s.Remove(ctx, "first"))
	ada.waitForText("h1", "/seats?row=7&q=%3Cb%3E")
	ada.waitForValue("location.hash", "#map")
	secondTab.waitForText("#position", "2")
	secondTab.waitForValue(`document.querySelector("progress").value`, "33")

	must(s.SetCapacity(ctx, 2))
	bo.waitForText("h1", "/without-script")
	if served := s.served.Load(); served != 2 {
		t.Errorf("the shop served %d requests to two visitors", served)
	}

	must(s.Pause(ctx))
	secondTab.waitForText("#message", "Admissions are paused for now. You keep your place.")
	must(s.CloseAndPurge(ctx))
	secondTab.waitForText("h1", "The waiting room is closed")
	secondTab.waitForValue(`document.querySelector("progress").checkVisibility()`, "false")
}

func TestThePageFollowsALongQueue(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), openShop(t, "Harbour Lights Festival", waitroom.Config{Capacity: 1000})
	for i := range 3000 {
		must(s.Join(ctx, fmt.Sprint(i)))
	}
	ada := newPhone(t)
	ada.runActions(chromedp.Navigate(s.url))
	ada.waitForText("#position", "2,001")
	for i := range 760 {
		must(s.Remove(ctx, fmt.Sprint(1000+i)))
	}
	ada.waitForValue(`document.dispatchEvent(new Event("visibilitychange"))`, "true")
	ada.waitForText("#position", "1,241")
	ada.waitForValue(`/^Estimated wait: about \d+ minutes$/.test(document.querySelector("#estimate").innerText)`, "true")
	ada.saveScreenshot(screenshot)
}

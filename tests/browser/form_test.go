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

const formPage = `<!doctype html><link rel="icon" href="data:,"><h1>form</h1>
<form method="post" action="%s"><input name="seat" value="A1"><button>Buy</button></form>`

// A formSite has a form at /seats that posts to /buy, a POST-only route behind the room.
type formSite struct {
	*waitroom.Room
	*httptest.Server
	purchases atomic.Int64
	isDown    atomic.Bool
}

func startFormSite(t *testing.T, guardsFormPage bool, startServer func(http.Handler) *httptest.Server) *formSite {
	s := &formSite{Room: must(waitroom.New(testredis.Start(t).Client(), "tickets", waitroom.Config{Capacity: 1, ClaimWindow: 8 * time.Second}))}
	guard := must(waitroom.Middleware(s.Room, waitroom.Options{Secrets: [][]byte{[]byte(strings.Repeat("s", 32))}, Timeout: 30 * time.Second}))
	var form http.Handler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, formPage, "/buy#top") })
	if guardsFormPage {
		form = guard(form)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /seats", form)
	mux.Handle("POST /buy", guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.purchases.Add(1)
		fmt.Fprintf(w, "<!doctype html><h1>%s %s</h1>", html.EscapeString(r.FormValue("seat")), html.EscapeString(r.Header.Get("Sec-Fetch-Site")))
	})))
	s.Server = startServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.isDown.Load() {
			http.Error(w, "bad gateway", http.StatusBadGateway)
			return
		}
		mux.ServeHTTP(w, r)
	}))
	t.Cleanup(s.Close)
	return s
}

func (p phone) submitForm() {
	p.t.Helper()
	p.waitForText("h1", "form")
	must(chromedp.Run(p.ctx, chromedp.Evaluate[bool](`(document.querySelector("button").click(), true)`)))
}

func TestAWaitingPageReachedByAFormUpdatesAndLeadsBack(t *testing.T) {
	t.Parallel()
	browser := newPhone(t)
	for _, test := range []struct{ hasScript, guardsFormPage bool }{{true, true}, {true, false}, {false, true}, {false, false}} {
		t.Logf("%+v", test)
		ctx, s, ada := t.Context(), startFormSite(t, test.guardsFormPage, httptest.NewServer), browser.newTab()
		must(chromedp.Call(ada.ctx, emulation.SetScriptExecutionDisabled, emulation.SetScriptExecutionDisabledParams{Value: !test.hasScript}))
		ada.runActions(chromedp.Navigate(s.URL + "/seats?row=7"))
		ada.waitForText("h1", "form")
		must(s.Reset(ctx)) // ends the session
		must(s.Pause(ctx))
		must(s.Join(ctx, "first"))

		ada.submitForm()
		ada.waitForText("main:last-of-type #position", "2")
		must(s.Remove(ctx, "first"))
		ada.waitForText("main:last-of-type #position", "1")
		ada.waitForValue(`[...document.querySelectorAll("main")].filter(m => m.checkVisibility()).length`, "1")
		if test.hasScript && test.guardsFormPage {
			ada.saveScreenshot(formScreenshot)
			s.isDown.Store(true)
			ada.waitForText("#advice", "The site is not answering. Keep this page open: it keeps trying.")
			s.isDown.Store(false)
		}
		must(s.Resume(ctx))
		ada.waitForText("h1", "form")
		ada.waitForValue("location.pathname + location.search", "/seats?row=7")
		if count := s.purchases.Load(); count != 0 {
			t.Errorf("the handler ran %d times before the form was sent again", count)
		}
		ada.submitForm()
		ada.waitForText("h1", "A1 same-origin")
	}
}

func TestAPaymentProvidersPostReachesTheHandler(t *testing.T) {
	t.Parallel()
	ada, s := newPhone(t), startFormSite(t, true, httptest.NewTLSServer)
	provider := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, formPage, s.URL+"/buy") }))
	defer provider.Close()
	ada.runActions(chromedp.Navigate(s.URL + "/seats"))
	ada.waitForText("h1", "form")
	ada.runActions(chromedp.Navigate(strings.Replace(provider.URL, "127.0.0.1", "localhost", 1))) // another site
	ada.submitForm()
	ada.waitForText("h1", "A1 cross-site")
}

package waitroom

import (
	"bytes"
	"crypto/sha256"
	_ "embed" // for the page
	"encoding/base64"
	"encoding/json"
	"fmt"
	"html/template"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync"

	"github.com/sluice/sluice/internal/problem"
)

var (
	//go:embed page/page.html
	pageHTML string
	//go:embed page/page.css
	pageCSS string
	//go:embed page/page.js
	pageJS string

	getDefaultPage = sync.OnceValue(func() *template.Template {
		return template.Must(template.New("page").Funcs(template.FuncMap{
			"style":  func() template.CSS { return template.CSS(pageCSS) },
			"script": func() template.JS { return template.JS(pageJS) },
		}).Parse(pageHTML))
	})
	// The page may use its own style and script, poll its own origin, and nothing else.
	getDefaultPagePolicy = sync.OnceValue(func() string {
		return fmt.Sprintf("default-src 'none'; connect-src 'self'; img-src data:; style-src %s; script-src %s", hashSource(pageCSS), hashSource(pageJS))
	})
)

type defaultPageData struct {
	View
	Method, HomePath, Refresh string
	IsStream                  bool
}

func hashSource(source string) string {
	digest := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(digest[:]) + "'"
}

// isPoll reports whether a request only asks for its visitor's state, and must never reach the handler.
func isPoll(r *http.Request) bool { return r.Header.Get("Sluice-Poll") != "" }

func formatRefresh(seconds int, target string) string {
	if target == "" {
		return strconv.Itoa(seconds)
	}
	return fmt.Sprintf("%d; url=%s", seconds, target)
}

// writeView writes the response for a visitor who does not reach the handler.
func (m *middleware) writeView(w http.ResponseWriter, r *http.Request, c credential, view View) {
	view.Title = m.Title
	if isForm(r) {
		view.ReturnURL = m.getReturnURL(r)
	}
	header, isStream := w.Header(), false
	var body bytes.Buffer
	var err error
	switch {
	case isPoll(r) || !strings.Contains(strings.ToLower(r.Header.Get("Accept")), "text/html"):
		header.Set("Content-Type", "application/json")
		err = json.NewEncoder(&body).Encode(struct {
			View
			ETASeconds int   `json:"eta_seconds"`
			PollMs     int64 `json:"poll_ms"`
		}{view, roundUpSeconds(view.ETA), view.PollAfter.Milliseconds()})
	case m.Page != nil:
		header.Set("Content-Type", "text/html; charset=utf-8")
		header.Set("Refresh", formatRefresh(view.PollSeconds(), view.ReturnURL))
		err = m.Page.Execute(&body, view)
	default:
		header.Set("Content-Type", "text/html; charset=utf-8")
		header.Set("Content-Security-Policy", getDefaultPagePolicy())
		refreshSeconds := view.PollSeconds()
		if isStream = m.needsStream(r, view); isStream {
			refreshSeconds = 1 // counted from the end of the stream
		}
		err = getDefaultPage().Execute(&body, defaultPageData{view, r.Method, m.HomePath, formatRefresh(refreshSeconds, view.ReturnURL), isStream})
	}
	if view.getStatusCode() != http.StatusOK {
		problem.RetryAfter(header, view.PollAfter)
	}
	if err != nil {
		m.client.GetLogger().Error("sluice: the waiting page failed", "room", m.name, "error", err)
		problem.Write(w, view.getStatusCode(), view.Headline)
		return
	}
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	if isStream {
		header.Set("X-Accel-Buffering", "no")
		_, _ = io.CopyN(io.Discard, r.Body, maxDiscardedBody) // net/http detects a disconnect only after the body
	} else {
		header.Set("Content-Length", strconv.Itoa(body.Len()))
	}
	w.WriteHeader(view.getStatusCode())
	if _, err := w.Write(body.Bytes()); err == nil && isStream {
		m.streamViews(w, r, c, view)
	}
}

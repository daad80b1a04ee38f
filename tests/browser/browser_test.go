// Package browser tests the waiting page in headless Chromium. It is a module of its own, so that the browser's
// driver stays out of users' builds. To renew the manual's picture:
//
//	go test -screenshot ../../docs/waiting-room.png
package browser

import (
	"context"
	"flag"
	"os"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
)

var (
	screenshot     = flag.String("screenshot", "", "write a picture of the waiting page to this file")
	formScreenshot = flag.String("form-screenshot", "", "write a picture of the page after a form to this file")
)

const phoneWidth = 360

// A phone is a browser with a profile of its own, and so one visitor.
type phone struct {
	t   *testing.T
	ctx context.Context
}

func newPhone(t *testing.T) phone {
	options := []chromedp.ExecAllocatorOption{chromedp.WSURLReadTimeout(time.Minute)}
	for _, name := range []string{
		"headless", "disable-gpu", "disable-quic", "no-first-run",
		"disable-background-networking", "disable-component-update", "disable-sync",
		"ignore-certificate-errors", // of httptest's servers
	} {
		options = append(options, chromedp.Flag(name, true))
	}
	// Chromium's sandbox does not run as root.
	options = append(options, chromedp.Flag("no-sandbox", os.Getuid() == 0))
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	ctx, stopBrowser := chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(stopBrowser)
	return phone{t, ctx}.newTab()
}

func (p phone) newTab() phone {
	p.t.Helper()
	ctx, closeTab := chromedp.NewContext(p.ctx)
	p.t.Cleanup(closeTab)
	p.ctx = ctx
	p.runActions(chromedp.EmulateViewport(phoneWidth, 560, chromedp.EmulateScale(2), chromedp.EmulateMobile))
	return p
}

func (p phone) runActions(actions ...chromedp.Action[chromedp.Void]) {
	p.t.Helper()
	if err := chromedp.Do(p.ctx, actions...); err != nil {
		p.t.Fatalf("driving Chromium (tests/run installs it): %v", err)
	}
}

// waitForValue waits until a JavaScript expression has this value. The page may be loading another meanwhile.
func (p phone) waitForValue(expression, expected string) {
	p.t.Helper()
	var got string
	var err error
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		if got, err = chromedp.Run(p.ctx, chromedp.Evaluate[string]("String("+expression+")")); err == nil && got == expected {
			return
		}
	}
	p.t.Fatalf("%s is %q (%v), expected %q", expression, got, err, expected)
}

func (p phone) waitForText(selector, expected string) {
	p.t.Helper()
	p.waitForValue(`document.querySelector("`+selector+`").innerText`, expected)
}

func (p phone) saveScreenshot(path *string) {
	if *path == "" {
		return
	}
	picture := must(chromedp.Run(p.ctx, chromedp.CaptureScreenshot()))
	if err := os.WriteFile(*path, picture, 0o644); err != nil {
		p.t.Fatal(err)
	}
}

package waitroom

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// View is what a visitor who is not inside is told. Options.Page is executed with it, and API clients get it as JSON.
type View struct {
	// Title is Options.Title.
	Title string `json:"title"`
	// State is "waiting", "full", "closed", "unavailable" (Redis is down), "cookies_required" or "new" (ask again).
	State string `json:"state"`
	// Notice is empty, or "missed_turn", "on_hold" or "not_open_yet" as in a Ticket. For a minute after the
	// visitor has had to rejoin, it is "reset", "session_ended" or "place_lost".
	Notice string `json:"notice,omitempty"`
	// Position is the queue position, from 1, or 0 if there is none to show.
	Position int `json:"position"`
	// Progress is the percentage of the queue that was ahead and no longer is.
	Progress int `json:"progress"`
	// ETA is 0 if there is no estimate. JSON has it as eta_seconds, and PollAfter as poll_ms.
	ETA       time.Duration `json:"-"`
	PollAfter time.Duration `json:"-"`
	// Headline, Message, Advice (whether to keep the page open) and Estimate say all this in English.
	Headline string `json:"headline"`
	Message  string `json:"message,omitempty"`
	Advice   string `json:"advice,omitempty"`
	Estimate string `json:"estimate,omitempty"`
	// Visitor is the name by which an operator admits or removes this visitor.
	Visitor string `json:"visitor,omitempty"`
	// ReturnURL is set if the request was a form, which has not been processed. It is the page to load when admitted.
	ReturnURL string `json:"-"`
}

const (
	stateNew         = "new"
	stateCookieless  = "cookies_required"
	stateUnavailable = "unavailable"

	reasonReset        = "reset"
	reasonSessionEnded = "session_ended"
	reasonPlaceLost    = "place_lost"

	unavailablePollInterval = 5 * time.Second
	cookielessPollInterval  = 10 * time.Second
)

var rejoinReasons = []string{reasonReset, reasonSessionEnded, reasonPlaceLost}

var noticeMessages = map[string]string{
	MissedTurn.String(): "Your turn came while you were away, and went to someone else. You are at the front for the next one.",
	OnHold.String():     "Admissions are paused for now. You keep your place.",
	NotOpenYet.String(): "Everyone who is here at the opening gets a random place, so there is no need to reload.",
	reasonReset:         "The line was restarted, and you have a new place.",
	reasonSessionEnded:  "Your visit has ended, and you are back in line.",
	reasonPlaceLost:     "Your earlier place has expired, and you have a new one.",
}

// getRejoinReason returns why the room no longer has the visitor of c, or "" if they never joined.
func getRejoinReason(c credential, absent Ticket) string {
	switch {
	case c.Stage == stageNew:
		return ""
	case c.Opening != absent.Opening:
		return reasonReset
	case c.Stage == stageAdmitted:
		return reasonSessionEnded
	}
	return reasonPlaceLost
}

func buildTicketView(ticket Ticket, c credential, rejoinReason string) View {
	view := View{State: ticket.State.String(), PollAfter: ticket.PollAfter}
	switch ticket.State {
	case Closed:
		view.Headline, view.Message = "The waiting room is closed", "Nobody is being let in, and places in line are no longer held."
		view.Advice = "You can close this page. If you keep it open and the room reopens, it joins the new line."
		return view
	case Full:
		view.Headline, view.Message = "The line is full", "You do not have a place yet."
		view.Advice = "Keep this page open. It joins the line as soon as there is space."
		return view
	}
	view.Headline, view.Notice, view.Visitor = "You are in line", ticket.Notice.String(), c.visitor
	view.Message, view.Position = noticeMessages[view.Notice], ticket.Position
	view.Advice = "Keep this page open. It takes you in by itself when your turn comes."
	if rejoinReason != "" {
		view.Notice, view.Message = rejoinReason, strings.TrimSpace(noticeMessages[rejoinReason]+" "+view.Message)
	}
	if c.FirstPosition > 0 && ticket.Position > 0 {
		view.Progress = 100 * (int(c.FirstPosition) - ticket.Position) / int(c.FirstPosition)
	}
	if ticket.Notice == NotOpenYet {
		view.Headline = "You are early"
		view.ETA, view.Estimate = ticket.ETA, "Opens in "+formatWait(ticket.ETA)
	} else if ticket.Notice != OnHold {
		view.ETA, view.Estimate = ticket.ETA, "Estimated wait: "+formatWait(ticket.ETA)
	}
	return view
}

func buildUnavailableView(c credential) View {
	view := View{State: stateUnavailable, Headline: "The line is on hold", PollAfter: unavailablePollInterval}
	view.Message = "We cannot let anyone in just now."
	view.Advice = "Keep this page open: it keeps trying."
	if c.Stage == stageWaiting {
		view.Message += " You keep your place."
	}
	return view
}

func buildCookielessView() View {
	return View{
		State: stateCookieless, PollAfter: cookielessPollInterval,
		Headline: "Please allow cookies", Message: "A cookie holds your place in line. Allow cookies for this site, and try again.",
	}
}

func (v View) getStatusCode() int {
	switch v.State {
	case Admitted.String():
		return http.StatusOK
	case Closed.String(), Full.String(), stateUnavailable:
		return http.StatusServiceUnavailable
	}
	return http.StatusTooManyRequests
}

// formatWait formats a wait with the low precision of an estimate.
func formatWait(wait time.Duration) string {
	switch {
	case wait < 45*time.Second:
		return "less than a minute"
	case wait < 90*time.Second:
		return "about a minute"
	case wait < 100*time.Minute:
		return fmt.Sprintf("about %d minutes", wait.Round(time.Minute)/time.Minute)
	case wait < 48*time.Hour:
		return fmt.Sprintf("about %d hours", wait.Round(time.Hour)/time.Hour)
	}
	return fmt.Sprintf("about %d days", wait.Round(24*time.Hour)/(24*time.Hour))
}

// Place returns Position with its thousands marked, as in 12,345.
func (v View) Place() string {
	digits := strconv.Itoa(v.Position)
	for end := len(digits) - 3; end > 0; end -= 3 {
		digits = digits[:end] + "," + digits[end:]
	}
	return digits
}

// PollSeconds returns PollAfter in whole seconds, rounded up, and at least 1.
func (v View) PollSeconds() int { return max(1, roundUpSeconds(v.PollAfter)) }

func roundUpSeconds(d time.Duration) int { return int((d + time.Second - 1) / time.Second) }

package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
)

// openTwoShops returns the URL of a round-robin balancer before two instances on one server, and one of them.
func openTwoShops(t *testing.T, capacity int) (string, *shop, *testredis.Server) {
	server := testredis.Start(t)
	balancerURL, first := openTwoShopsOn(t, capacity, func() redis.UniversalClient { return redis.NewClient(server.Options()) })
	return balancerURL, first, server
}

func openTwoShopsOn(t *testing.T, capacity int, connect func() redis.UniversalClient) (string, *shop) {
	var shops [2]*shop
	for i := range shops {
		rdb := connect()
		s, err := openShop(t.Context(), rdb, config{capacity: capacity, claimWindow: time.Minute, proxy: "127.0.0.1", passwordRounds: 1})
		if err != nil {
			t.Fatal(err)
		}
		shops[i] = s
		t.Cleanup(func() { _, _ = s.sluice.Close(), rdb.Close() })
	}
	var turn atomic.Int64
	balancer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		shops[turn.Add(1)%2].ServeHTTP(w, r)
	}))
	t.Cleanup(balancer.Close)
	return balancer.URL, shops[0]
}

// listSales returns each owned seat as "SEAT BUYER", and the buyer of each payment.
func listSales(t *testing.T, s *shop) (owned, payers []string) {
	owners, ownersErr := s.listOwners(t.Context())
	states, statesErr := s.payments.listOrders(t.Context())
	if err := errors.Join(ownersErr, statesErr); err != nil {
		t.Fatal(err)
	}
	for seat, owner := range owners {
		owned = append(owned, seat+" "+owner)
	}
	for orderID, state := range states {
		if state == orderPaid {
			payers = append(payers, getBuyer(orderID))
		}
	}
	return owned, payers
}

// A visitor is a browser with an address of its own.
type visitor struct {
	t             *testing.T
	shop, address string
	client        *http.Client
}

func newVisitor(t *testing.T, shop string, number int) *visitor {
	jar, _ := cookiejar.New(nil)
	return &visitor{t, shop, fmt.Sprint("192.0.2.", number), &http.Client{Jar: jar}}
}

// sendRequest posts the form, if there is one, and follows redirects.
func (v *visitor) sendRequest(path string, form url.Values) (status int, page string) {
	method := http.MethodPost
	if form == nil {
		method = http.MethodGet
	}
	request, _ := http.NewRequestWithContext(v.t.Context(), method, v.shop+path, strings.NewReader(form.Encode()))
	request.Header = http.Header{"Content-Type": {"application/x-www-form-urlencoded"}, "X-Forwarded-For": {v.address}}
	response, err := v.client.Do(request)
	if err != nil {
		v.t.Error(err)
		return 0, ""
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(body)
}

// sendUntilAccepted repeats a visit for as long as it is told to wait.
func (v *visitor) sendUntilAccepted(path string, form url.Values) (status int, page string) {
	for ; ; time.Sleep(20 * time.Millisecond) {
		if status, page = v.sendRequest(path, form); status != http.StatusTooManyRequests && status != http.StatusServiceUnavailable {
			return status, page
		}
	}
}

func (v *visitor) expectPage(path string, form url.Values, status int, text string) {
	v.t.Helper()
	if got, page := v.sendUntilAccepted(path, form); got != status || !strings.Contains(page, text) {
		v.t.Errorf("%s: expected %d and %q, got %d\n%s", path, status, text, got, page)
	}
}

func buildLoginForm(name, password string) url.Values {
	return url.Values{"name": {name}, "password": {password}}
}

// doubleClickSeat clicks twice at once, and reports whether the seat is now the visitor's.
func (v *visitor) doubleClickSeat(seat string) bool {
	var statuses [2]int
	var clicks sync.WaitGroup
	for i := range statuses {
		clicks.Go(func() {
			statuses[i], _ = v.sendUntilAccepted("/checkout", url.Values{"seat": {seat}, "key": {"for " + seat}})
		})
	}
	clicks.Wait()
	if statuses != [2]int{200, 200} && statuses != [2]int{409, 409} {
		v.t.Errorf("two clicks on %s got %v", seat, statuses)
	}
	return statuses[0] == http.StatusOK
}

func TestNoSeatIsSoldTwiceInARush(t *testing.T) {
	t.Parallel()
	shopURL, s, _ := openTwoShops(t, rushCapacity)
	runRush(t, shopURL, s)
}

func TestNoSeatIsSoldTwiceOnACluster(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, false)
	shopURL, s := openTwoShopsOn(t, rushCapacity, func() redis.UniversalClient { return redis.NewClusterClient(cluster.Options()) })
	runRush(t, shopURL, s)
}

const rushBuyers, rushCapacity = 24, 12

func runRush(t *testing.T, shopURL string, s *shop) {
	var mu sync.Mutex
	var bought []string
	var inside atomic.Int64
	var rush sync.WaitGroup
	for number := range rushBuyers {
		rush.Go(func() {
			v, name := newVisitor(t, shopURL, number), fmt.Sprint("buyer", number)
			v.expectPage("/", nil, http.StatusOK, "Sign in")
			if count := inside.Add(1); count > rushCapacity {
				t.Errorf("%d visitors are inside", count)
			}
			v.expectPage("/login", buildLoginForm(name, "secret"), http.StatusOK, "Welcome")
			// Everyone wants the best seat that is left.
			if best := slices.IndexFunc(seatNames, v.doubleClickSeat); best >= 0 {
				mu.Lock()
				bought = append(bought, seatNames[best]+" "+name)
				mu.Unlock()
			}
			inside.Add(-1)
			v.expectPage("/leave", url.Values{}, http.StatusOK, "Thank you")
		})
	}
	rush.Wait()

	owned, paid := listSales(t, s)
	var owners []string
	for _, sale := range owned {
		owners = append(owners, strings.Fields(sale)[1])
	}
	for _, list := range [][]string{bought, owned, owners, paid} {
		slices.Sort(list)
	}
	if len(owned) != len(seatNames) || !slices.Equal(bought, owned) || !slices.Equal(paid, owners) {
		t.Errorf("told to buyers: %q\nowned: %q\npaid for: %q", bought, owned, paid)
	}
}

func TestSigningIn(t *testing.T) {
	t.Parallel()
	shop, _, _ := openTwoShops(t, 1)
	v := newVisitor(t, shop, 1)
	v.expectPage("/checkout", url.Values{"seat": {"A1"}, "key": {"k"}}, http.StatusForbidden, "Sign in first")
	v.expectPage("/login", buildLoginForm("<ada>", "right"), http.StatusOK, "&lt;ada&gt;")
	v.expectPage("/login", buildLoginForm(" <Ada> ", "wrong"), http.StatusForbidden, "another password")
	v.expectPage("/checkout", url.Values{"seat": {"Z9"}, "key": {"k"}}, http.StatusBadRequest, "no such seat")
	testredis.WaitUntil(t, "guesses are refused", func() bool {
		_, page := v.sendRequest("/login", buildLoginForm("<ada>", "guess"))
		return strings.Contains(page, "Too many attempts")
	})
	if _, page := newVisitor(t, shop, 2).sendRequest("/", nil); strings.Contains(page, "Sign in") {
		t.Error("a second visitor got into a shop for one")
	}
}

func TestOnePageBuysOneSeat(t *testing.T) {
	t.Parallel()
	shop, _, _ := openTwoShops(t, 1)
	v := newVisitor(t, shop, 1)
	v.expectPage("/login", buildLoginForm("ada", "secret"), http.StatusOK, "Welcome")
	v.expectPage("/checkout", url.Values{"seat": {"A1"}, "key": {"k"}}, http.StatusOK, "Your seats: A1<")
	v.expectPage("/checkout", url.Values{"seat": {"A2"}, "key": {"k"}}, http.StatusUnprocessableEntity, "already chosen another seat")
}

// The stalls outlast go-redis's read timeout, so that it resends commands, and at 13 s also the seat's lease.
func TestAStalledRedisGivesOnePaymentAndItsSeatOrNeither(t *testing.T) {
	t.Parallel()
	var stalls sync.WaitGroup
	for _, stall := range []time.Duration{7 * time.Second, 13 * time.Second} {
		shopURL, s, server := openTwoShops(t, 1)
		v := newVisitor(t, shopURL, 1)
		v.expectPage("/login", buildLoginForm("ada", "secret"), http.StatusOK, "Welcome")
		var click sync.WaitGroup
		click.Go(func() { v.sendRequest("/checkout", url.Values{"seat": {"A1"}, "key": {"k"}}) })
		for !server.Admin.HExists(t.Context(), ordersKey, "A1").Val() { // then the payment is under way
			time.Sleep(time.Millisecond)
		}
		server.Pause()
		stalls.Go(func() {
			time.Sleep(stall)
			server.Resume()
			click.Wait()
			if owned, payers := listSales(t, s); len(owned) != len(payers) || len(payers) > 1 {
				t.Errorf("after %v: seats %q, payments %q", stall, owned, payers)
			}
			v.expectPage("/checkout", url.Values{"seat": {"A1"}, "key": {"again"}}, http.StatusOK, "Your seats: A1<")
			if _, payers := listSales(t, s); len(payers) != 1 {
				t.Errorf("after %v and a second click: payments %q", stall, payers)
			}
		})
	}
	stalls.Wait()
}

func TestFormsAndSessions(t *testing.T) {
	t.Parallel()
	shop, _, _ := openTwoShops(t, 5)
	v, name := newVisitor(t, shop, 1), strings.Repeat("海", 30)
	for _, path := range []string{"/login", "/checkout", "/leave"} {
		v.expectPage(path, nil, http.StatusOK, "Sign in")
	}
	v.expectPage("/?from=mail", nil, http.StatusOK, `name="next" value="/?from=mail"`)
	v.expectPage("/login", buildLoginForm(name, "secret"), http.StatusOK, "Welcome")
	v.expectPage("/leave", url.Values{}, http.StatusOK, "Thank you")
	v.expectPage("/", nil, http.StatusOK, "Sign in")
	v.expectPage("/login", buildLoginForm(name, "wrong"), http.StatusForbidden, `value="`+name+`"`)

	form := buildLoginForm(name, "secret")
	form.Set("next", "/goodbye")
	v.expectPage("/login", form, http.StatusOK, "Thank you")
	for _, next := range []string{"//other.example/", "https://other.example/", "///other.example", `/\other.example`} {
		request := httptest.NewRequest("POST", "/login", nil)
		request.PostForm = url.Values{"next": {next}}
		if page := readLoginForm(request, ""); !slices.Contains([]string{"/", "/other.example", "/%5Cother.example"}, page.Next) {
			t.Errorf("%s: got %s", next, page.Next)
		}
	}
}

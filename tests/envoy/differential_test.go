package envoy_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

const (
	domainCount           = 8
	requestCountPerDomain = 100
)

// avoidWindowEnd waits until no window of length period ends within margin.
func avoidWindowEnd(period, margin time.Duration) {
	if remainder := period - time.Duration(time.Now().UnixNano())%period; remainder < margin {
		time.Sleep(remainder + 10*time.Millisecond)
	}
}

func TestGeneratedRequestsGetEqualResponses(t *testing.T) {
	const stopIncrement = "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT"
	for index, scenario := range []struct {
		name      string
		generator generator
		variables []string
		// peerVariable makes the peer charge as Sluice does by default.
		peerVariable string
	}{
		{name: "default", generator: generator{isAtomic: true, omitsDescriptorHits: true}, peerVariable: stopIncrement + "=true"},
		{name: "charge none", generator: generator{isAtomic: true}, variables: []string{stopIncrement + "=true"}},
		{name: "charge all", variables: []string{stopIncrement + "=false"}},
		{name: "shadow mode", variables: []string{stopIncrement + "=false", "SHADOW_MODE=true", "LIMIT_LIMIT_HEADER=X-Limit"}},
	} {
		t.Run(scenario.name, func(t *testing.T) {
			g, files := &scenario.generator, map[string]string{}
			g.Rand = rand.New(rand.NewPCG(1, uint64(index)))
			for domain := range domainCount {
				files[fmt.Sprint(domain, ".yaml")] = g.generateConfig(fmt.Sprint("domain", domain))
			}
			peer, sluice := startServices(t, files, scenario.peerVariable, append(scenario.variables, "LIMIT_RESPONSE_HEADERS_ENABLED=true")...)
			avoidWindowEnd(24*time.Hour, 30*time.Second)
			statusCounts := map[rlspb.RateLimitResponse_Code]int{}
			for i := range (domainCount + 1) * requestCountPerDomain { // the last domain is unknown
				request := g.generateRequest(fmt.Sprint("domain", i/requestCountPerDomain))
				for _, status := range compareResponses(t, peer, sluice, request, i%5 == 0).Statuses {
					if status.CurrentLimit != nil {
						statusCounts[status.Code]++
					}
				}
			}
			t.Logf("statuses with a limit: %v", statusCounts)
			if statusCounts[rlspb.RateLimitResponse_OK] < 200 || statusCounts[rlspb.RateLimitResponse_OVER_LIMIT] < 200 {
				t.Error("the generator produced fewer than 200 of one status")
			}
		})
	}
}

func TestShortUnitsGetEqualResponses(t *testing.T) {
	config := "domain: short\ndescriptors:\n"
	for _, unit := range []string{"second", "minute", "hour"} {
		config += fmt.Sprintf("  - {key: %s, rate_limit: {unit: %[1]s, requests_per_unit: 5}}\n", unit)
	}
	peer, sluice := startServices(t, map[string]string{"short.yaml": config}, "")
	var request rlspb.RateLimitRequest
	requireNoError(t, protojson.Unmarshal([]byte(`{"domain": "short", "descriptors": [
		{"entries": [{"key": "second"}]}, {"entries": [{"key": "minute"}]}, {"entries": [{"key": "hour"}]}]}`), &request))
	avoidWindowEnd(time.Minute, 5*time.Second)
	compareResponses(t, peer, sluice, &request, false)
	time.Sleep(1100 * time.Millisecond)
	if response := compareResponses(t, peer, sluice, &request, false); response.Statuses[0].LimitRemaining != 4 {
		t.Errorf("the window of one second did not restart: %v", response)
	}
}

func TestInvalidJSONRequestsGetEqualStatuses(t *testing.T) {
	peer, sluice := startServices(t, map[string]string{"a.yaml": "domain: a"}, "")
	for _, body := range []string{"", "{", "[]", "{}", `{"domain": "a"}`, `{"descriptors": [{}]}`, `{"domain": "a", "descriptors": [{}], "x": 1}`} {
		expected, _ := peer.postJSON(t, body)
		if actual, _ := sluice.postJSON(t, body); actual != expected || actual != http.StatusBadRequest {
			t.Errorf("%q: status %d, and %d from the peer", body, actual, expected)
		}
	}
}

func compareResponses(t *testing.T, peer, sluice endpoint, request *rlspb.RateLimitRequest, usesJSON bool) *rlspb.RateLimitResponse {
	t.Helper()
	start := time.Now()
	expected, expectedStatus := peer.sendRequest(t, request, usesJSON)
	actual, actualStatus := sluice.sendRequest(t, request, usesJSON)
	alignResetTimes(expected, actual, time.Now().Unix()-start.Unix())
	if actualStatus != expectedStatus || !proto.Equal(actual, expected) {
		text := fmt.Sprintf("request %v\nsluice  %d %v\npeer    %d %v", request, actualStatus, actual, expectedStatus, expected)
		t.Fatal(strings.ReplaceAll(text, strings.Repeat("x", 600), "x…"))
	}
	return actual
}

// alignResetTimes copies each reset time from actual to expected, if the seconds between the calls explain the difference.
func alignResetTimes(expected, actual *rlspb.RateLimitResponse, elapsedSeconds int64) {
	isExplained := func(expected, actual int64) bool { return actual <= expected && actual >= expected-elapsedSeconds }
	for i := range min(len(expected.Statuses), len(actual.Statuses)) {
		if from, to := actual.Statuses[i].DurationUntilReset, expected.Statuses[i].DurationUntilReset; from != nil && to != nil && isExplained(to.Seconds, from.Seconds) {
			to.Seconds = from.Seconds
		}
	}
	if from, to := actual.ResponseHeadersToAdd, expected.ResponseHeadersToAdd; len(from) == 3 && len(to) == 3 {
		actualSeconds, _ := strconv.ParseInt(from[2].Value, 10, 64)
		if expectedSeconds, _ := strconv.ParseInt(to[2].Value, 10, 64); isExplained(expectedSeconds, actualSeconds) {
			to[2].Value = from[2].Value
		}
	}
}

func (e endpoint) sendRequest(t *testing.T, request *rlspb.RateLimitRequest, usesJSON bool) (response *rlspb.RateLimitResponse, httpStatus int) {
	t.Helper()
	if !usesJSON {
		response, err := e.ShouldRateLimit(t.Context(), request)
		requireNoError(t, err)
		return response, 0
	}
	httpStatus, body := e.postJSON(t, protojson.Format(request))
	response = &rlspb.RateLimitResponse{}
	requireNoError(t, protojson.Unmarshal(body, response))
	return response, httpStatus
}

func (e endpoint) postJSON(t *testing.T, text string) (status int, body []byte) {
	t.Helper()
	response, err := http.Post(e.baseURL+"/json", "application/json", strings.NewReader(text))
	requireNoError(t, err)
	defer response.Body.Close()
	body, err = io.ReadAll(response.Body)
	requireNoError(t, err)
	return response.StatusCode, body
}

package main

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	descriptorpb "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/sluice/sluice/internal/testredis"
)

// envoyConfig has limits that the load never reaches. "short" expires within a second, so Redis stays small.
const envoyConfig = `domain: bench
descriptors:
  - {key: user, rate_limit: {unit: minute, requests_per_unit: 1000000}}
  - {key: address, rate_limit: {unit: minute, requests_per_unit: 1000000}}
  - {key: tenant, rate_limit: {unit: hour, requests_per_unit: 1000000000}}
  - {key: short, detailed_metric: true, rate_limit: {unit: second, requests_per_unit: 1000000}}
`

func envoySuite(s *session) {
	scriptctl := s.buildOnDemand("..", "./cmd/scriptctl")
	peer := s.buildOnDemand("../tests/envoy", "github.com/envoyproxy/ratelimit/src/service_cmd")
	for _, keys := range [][]string{{"user"}, {"user", "address", "tenant"}} {
		for _, streamCount := range []int{16, 256} {
			s.table(fmt.Sprintf("Envoy's protocol, %d streams, descriptors per request: %d", streamCount, len(keys)), func() {
				requests := make([][]byte, 20_000)
				for i := range requests {
					requests[i] = encodeEnvoyRequest(keys, i)
				}
				const localCache = "LOCAL_CACHE_SIZE_IN_BYTES=10000000"
				s.compare(comparison{callers: streamCount, extraTitle: "service CPU µs", contenders: []contender{
					s.newEnvoyContender("sluice", requests, []string{scriptctl(), "serve"}),
					s.newEnvoyContender("envoyproxy/ratelimit, a pipeline per request", requests, []string{peer()}, localCache,
						fmt.Sprint("REDIS_POOL_SIZE=", min(streamCount, 64))),
					s.newEnvoyContender("envoyproxy/ratelimit, implicit pipelining", requests, []string{peer()}, localCache,
						"REDIS_POOL_SIZE=4", "REDIS_PIPELINE_WINDOW=150us", fmt.Sprint("REDIS_PIPELINE_LIMIT=", streamCount/2)),
				}})
			})
		}
	}
	// This takes minutes, so it runs only on request: go run . -only "10 million" envoy
	if s.only != "" {
		s.table("Memory of the service over 10 million distinct descriptor values", func() { s.measureServiceMemory(scriptctl()) })
	}
}

func (s *session) newEnvoyContender(name string, requests [][]byte, commandLine []string, variables ...string) contender {
	server := testredis.Start(s)
	service := s.startServiceProcess(server, commandLine, variables)
	var requestCount atomic.Int64
	startCPU := service.readCPUTime()
	return contender{
		name: name, servers: []*testredis.Server{server},
		op: func(ctx context.Context, _ int, random uint64) error {
			requestCount.Add(1)
			return sendEnvoyRequest(ctx, service.connection, requests[random%uint64(len(requests))])
		},
		extra: func() string {
			return fixed(microseconds(service.readCPUTime()-startCPU)/float64(requestCount.Load()), 1)
		},
	}
}

func (s *session) measureServiceMemory(scriptctl string) {
	const stepCount, valueCountPerStep = 10, 1_000_000
	service := s.startServiceProcess(testredis.Start(s), []string{scriptctl, "serve"}, nil)
	header("distinct values", "resident MiB")
	for step := range stepCount {
		s.fill(valueCountPerStep, func(ctx context.Context, i int) error {
			return sendEnvoyRequest(ctx, service.connection, encodeEnvoyRequest([]string{"short"}, step*valueCountPerStep+i))
		})
		row((step+1)*valueCountPerStep, fixed(service.readResidentMiB(), 1))
	}
}

func encodeEnvoyRequest(keys []string, subject int) []byte {
	request := &rlspb.RateLimitRequest{Domain: "bench"}
	for _, key := range keys {
		entry := &descriptorpb.RateLimitDescriptor_Entry{Key: key, Value: strconv.Itoa(subject)}
		request.Descriptors = append(request.Descriptors, &descriptorpb.RateLimitDescriptor{Entries: []*descriptorpb.RateLimitDescriptor_Entry{entry}})
	}
	encoded, _ := proto.Marshal(request) // cannot fail for ASCII strings
	return encoded
}

// sendEnvoyRequest sends a deadline, as Envoy does, and checks that the response starts with overall_code OK.
func sendEnvoyRequest(ctx context.Context, connection *grpc.ClientConn, request []byte) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	var response []byte
	err := connection.Invoke(ctx, rlspb.RateLimitService_ShouldRateLimit_FullMethodName, request, &response)
	if err == nil && !bytes.HasPrefix(response, []byte{1 << 3, byte(rlspb.RateLimitResponse_OK)}) {
		return fmt.Errorf("the response is not OK: %x", response)
	}
	return err
}

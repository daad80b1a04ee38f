package service_test

import (
	"net"
	"strings"
	"testing"

	discoverypb "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	configpb "github.com/envoyproxy/go-control-plane/ratelimit/config/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sluice/sluice/internal/service"
)

type adsStream = discoverypb.AggregatedDiscoveryService_StreamAggregatedResourcesServer

// managementServer hands each stream to the test, and ends it on a value from disconnect.
type managementServer struct {
	discoverypb.UnimplementedAggregatedDiscoveryServiceServer
	streams    chan adsStream
	disconnect chan struct{}
}

func (m *managementServer) StreamAggregatedResources(stream adsStream) error {
	m.streams <- stream
	select {
	case <-m.disconnect:
	case <-stream.Context().Done():
	}
	return nil
}

// pushConfig sends one version, and returns the acknowledgement or rejection.
func pushConfig(t *testing.T, stream adsStream, version string, requestsPerYear uint32, unknownFields []byte) *discoverypb.DiscoveryRequest {
	descriptor := &configpb.RateLimitDescriptor{Key: "user", RateLimit: &configpb.RateLimitPolicy{Unit: configpb.RateLimitUnit_YEAR, RequestsPerUnit: requestsPerYear}}
	descriptor.ProtoReflect().SetUnknown(unknownFields)
	resource, err := anypb.New(&configpb.RateLimitConfig{Name: "policy", Domain: "api", Descriptors: []*configpb.RateLimitDescriptor{descriptor}})
	requireNoError(t, err)
	requireNoError(t, stream.Send(&discoverypb.DiscoveryResponse{VersionInfo: version, Nonce: "nonce" + version, TypeUrl: resource.TypeUrl, Resources: []*anypb.Any{resource}}))
	reply, err := stream.Recv()
	requireNoError(t, err)
	if reply.ResponseNonce != "nonce"+version || reply.TypeUrl != resource.TypeUrl {
		t.Errorf("reply to version %s: %v", version, reply)
	}
	return reply
}

func TestXDSDeliversConfig(t *testing.T) {
	t.Parallel()
	management, server := &managementServer{streams: make(chan adsStream, 4), disconnect: make(chan struct{})}, grpc.NewServer()
	discoverypb.RegisterAggregatedDiscoveryServiceServer(server, management)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	acceptStream := func() adsStream {
		stream := <-management.streams
		if request, err := stream.Recv(); err != nil || request.Node.GetId() != "node-1" || request.Node.Metadata.AsMap()["zone"] != "a" {
			t.Fatalf("first request: %v, %v", request, err)
		}
		return stream
	}

	environment, err := service.ReadEnvironment([]string{
		"CONFIG_TYPE=GRPC_XDS_SOTW", "CONFIG_GRPC_XDS_SERVER_URL=" + listener.Addr().String(),
		"CONFIG_GRPC_XDS_NODE_ID=node-1", "CONFIG_GRPC_XDS_NODE_METADATA=zone=a",
	})
	requireNoError(t, err)
	options, _ := newOptions(t)
	options.ConfigPaths, options.XDS = nil, environment.Options.XDS
	running := startService(t, options)
	connection, stream := dialGRPC(t, running, nil), acceptStream()
	waitForResponse(t, running.HTTPAddress, "/healthcheck", 500, "xDS")
	if _, err := sendUserRequest(t, connection); status.Code(err) != codes.Unavailable {
		t.Errorf("error %v before the first config, expected UNAVAILABLE", err)
	}

	quotaModeField, unknownField := []byte{7 << 3, 1}, []byte{15 << 3, 1}
	if reply := pushConfig(t, stream, "1", 1000, quotaModeField); reply.VersionInfo != "1" || reply.ErrorDetail != nil {
		t.Errorf("expected an acknowledgement: %v", reply)
	}
	waitForResponse(t, running.HTTPAddress, "/healthcheck", 200, "OK")
	if reply := pushConfig(t, stream, "2", 2000, unknownField); reply.VersionInfo != "1" || !strings.Contains(reply.ErrorDetail.GetMessage(), "field 15 of RateLimitDescriptor") {
		t.Errorf("expected a rejection: %v", reply)
	}
	management.disconnect <- struct{}{}
	waitForLimit(t, connection, 1000)
	pushConfig(t, acceptStream(), "3", 3000, nil)
	waitForLimit(t, connection, 3000)
}

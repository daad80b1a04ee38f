package envoy

import (
	"context"
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"time"

	corepb "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoverypb "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	configpb "github.com/envoyproxy/go-control-plane/ratelimit/config/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sluice/sluice/internal/yamlfile"
)

const (
	configTypeURL      = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig"
	maxXDSMessageBytes = 256 << 20
	minXDSRetryDelay   = 250 * time.Millisecond
	maxXDSRetryDelay   = 10 * time.Second
	// quotaModeField is RateLimitDescriptor.quota_mode, which is newer than the generated types.
	quotaModeField = 7
)

// XDSOptions locates a management server that delivers the config by the state-of-the-world ADS protocol.
type XDSOptions struct {
	Address      string
	NodeID       string
	NodeMetadata map[string]string
	Headers      map[string]string
	// LoadTLSConfig is called for each connection, so that rotated certificates are used. Nil means no TLS.
	LoadTLSConfig func() (*tls.Config, error)
}

// WatchXDS applies each config that the management server sends, until ctx ends. An invalid config is rejected, and
// the last valid one stays in effect, as it does while the server is unreachable. onUpdate receives nil or the
// reason for the rejection.
func (s *Server) WatchXDS(ctx context.Context, options XDSOptions, onUpdate func(error)) {
	for delay := minXDSRetryDelay; ; delay = min(2*delay, maxXDSRetryDelay) {
		err := s.receiveConfigs(ctx, options, func(err error) {
			delay = minXDSRetryDelay
			onUpdate(err)
		})
		if ctx.Err() != nil {
			return
		}
		s.logger.Warn("the xDS stream failed and will be reopened", "address", options.Address, "error", err)
		select {
		case <-time.After(delay/2 + rand.N(delay/2)):
		case <-ctx.Done():
			return
		}
	}
}

// receiveConfigs runs one stream until it fails.
func (s *Server) receiveConfigs(ctx context.Context, options XDSOptions, onUpdate func(error)) error {
	connection, err := options.dial()
	if err != nil {
		return err
	}
	defer connection.Close()
	ctx = metadata.NewOutgoingContext(ctx, metadata.New(options.Headers))
	stream, err := discoverypb.NewAggregatedDiscoveryServiceClient(connection).StreamAggregatedResources(ctx)
	if err != nil {
		return err
	}
	node := &corepb.Node{Id: options.NodeID, Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{}}}
	for key, value := range options.NodeMetadata {
		node.Metadata.Fields[key] = structpb.NewStringValue(value)
	}
	// A new stream states no version: a restarted server may reuse version numbers for other content.
	request := &discoverypb.DiscoveryRequest{Node: node, TypeUrl: configTypeURL}
	for {
		_ = stream.Send(request) // Recv returns the stream's error
		response, err := stream.Recv()
		if err != nil {
			return err
		}
		err = s.applyResources(response.Resources)
		onUpdate(err)
		request = &discoverypb.DiscoveryRequest{Node: node, TypeUrl: configTypeURL, VersionInfo: request.VersionInfo, ResponseNonce: response.Nonce}
		if err != nil {
			request.ErrorDetail = status.New(codes.InvalidArgument, err.Error()).Proto()
		} else {
			request.VersionInfo = response.VersionInfo
		}
	}
}

func (o *XDSOptions) dial() (*grpc.ClientConn, error) {
	transport := insecure.NewCredentials()
	if o.LoadTLSConfig != nil {
		config, err := o.LoadTLSConfig()
		if err != nil {
			return nil, err
		}
		transport = credentials.NewTLS(config)
	}
	return grpc.NewClient(o.Address, grpc.WithTransportCredentials(transport),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxXDSMessageBytes)),
		// gRPC servers disconnect a client that pings more often than every 5 minutes.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 6 * time.Minute}))
}

func (s *Server) applyResources(resources []*anypb.Any) error {
	sources := make([]*Source, len(resources))
	for i, resource := range resources {
		var message configpb.RateLimitConfig
		if err := resource.UnmarshalTo(&message); err != nil {
			return fmt.Errorf("xDS resource %d: %w", i, err)
		}
		source := &Source{origin: fmt.Sprintf("xDS resource %q", message.Name)}
		var err error
		if source.Descriptors, err = convertDescriptors(message.Descriptors); err != nil {
			return fmt.Errorf("%s: %w", source.origin, err)
		}
		source.Domain.Value, sources[i] = message.Domain, source
	}
	config, err := s.Compile(sources)
	if err == nil {
		s.SetConfig(config)
	}
	return err
}

func convertDescriptors(messages []*configpb.RateLimitDescriptor) ([]yamlfile.Located[descriptorSource], error) {
	sources := make([]yamlfile.Located[descriptorSource], len(messages))
	for i, message := range messages {
		source := descriptorSource{Key: message.Key, Value: message.Value, ShadowMode: message.ShadowMode, DetailedMetric: message.DetailedMetric}
		var err error
		if source.QuotaMode, err = readUnknownFields(message); err != nil {
			return nil, err
		}
		if policy := message.RateLimit; policy != nil {
			if _, err = readUnknownFields(policy); err != nil {
				return nil, err
			}
			source.RateLimit.Value = convertPolicy(policy)
		}
		if source.Descriptors, err = convertDescriptors(message.Descriptors); err != nil {
			return nil, err
		}
		sources[i].Value = source
	}
	return sources, nil
}

func convertPolicy(policy *configpb.RateLimitPolicy) *rateLimitSource {
	source := &rateLimitSource{RequestsPerUnit: policy.RequestsPerUnit, Unlimited: policy.Unlimited, Name: policy.Name}
	source.Unit.Value = policy.Unit.String()
	for _, replaced := range policy.Replaces {
		source.Replaces = append(source.Replaces, replacedLimit{replaced.Name})
	}
	return source
}

// readUnknownFields returns a descriptor's quota_mode. Any other unknown field is an error, since it may change decisions.
func readUnknownFields(message proto.Message) (quotaMode bool, err error) {
	_, isDescriptor := message.(*configpb.RateLimitDescriptor)
	for data := message.ProtoReflect().GetUnknown(); len(data) > 0; {
		number, wireType, tagLength := protowire.ConsumeTag(data)
		if !isDescriptor || number != quotaModeField || wireType != protowire.VarintType {
			return false, fmt.Errorf("field %d of %s is not supported", number, proto.MessageName(message).Name())
		}
		value, valueLength := protowire.ConsumeVarint(data[tagLength:])
		quotaMode, data = value != 0, data[tagLength+valueLength:]
	}
	return quotaMode, nil
}

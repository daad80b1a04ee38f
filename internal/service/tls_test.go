package service_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"testing"
	"time"

	"google.golang.org/grpc/credentials"

	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/testredis"
)

// identity is a self-signed certificate, which is also its own authority.
type identity struct {
	certificatePEM, keyPEM string
	certificate            tls.Certificate
}

func newIdentity(t *testing.T, dnsName string) identity {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	requireNoError(t, err)
	template := &x509.Certificate{DNSNames: []string{dnsName}, NotAfter: time.Now().Add(time.Hour)}
	certificateDER, err := x509.CreateCertificate(rand.Reader, template, template, publicKey, privateKey)
	requireNoError(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(privateKey)
	requireNoError(t, err)
	return identity{
		string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificateDER})),
		string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER})),
		tls.Certificate{Certificate: [][]byte{certificateDER}, PrivateKey: privateKey},
	}
}

func TestMutualTLSAndCertificateRotation(t *testing.T) {
	t.Parallel()
	server, client, otherName, otherAuthority := newIdentity(t, "sluice"), newIdentity(t, "envoy"), newIdentity(t, "other"), newIdentity(t, "envoy")
	directory := t.TempDir()
	writeTLSFiles := func() service.TLSFiles {
		return service.TLSFiles{
			Certificate: writeFile(t, directory, "tls.crt", server.certificatePEM), Key: writeFile(t, directory, "tls.key", server.keyPEM),
			CA: writeFile(t, directory, "ca.crt", client.certificatePEM+otherName.certificatePEM), PeerName: "envoy",
		}
	}
	options, _ := newOptions(t)
	options.HTTP.TLS, options.GRPC.TLS = writeTLSFiles(), writeTLSFiles()
	running := startService(t, options)

	connectAs := func(certificates ...tls.Certificate) (grpcErr, httpErr error) {
		config := &tls.Config{ServerName: "sluice", RootCAs: x509.NewCertPool(), Certificates: certificates}
		config.RootCAs.AppendCertsFromPEM([]byte(server.certificatePEM))
		_, grpcErr = sendUserRequest(t, dialGRPC(t, running, credentials.NewTLS(config)))
		httpClient := http.Client{Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
		response, httpErr := httpClient.Get("https://" + running.HTTPAddress.String() + "/livez")
		if httpErr == nil {
			httpErr = response.Body.Close()
		}
		return grpcErr, httpErr
	}
	if grpcErr, httpErr := connectAs(client.certificate); grpcErr != nil || httpErr != nil {
		t.Errorf("valid client: %v, %v", grpcErr, httpErr)
	}
	for name, certificates := range map[string][]tls.Certificate{"none": nil, "other name": {otherName.certificate}, "other authority": {otherAuthority.certificate}} {
		if grpcErr, httpErr := connectAs(certificates...); grpcErr == nil || httpErr == nil {
			t.Errorf("client certificate %s was accepted: %v, %v", name, grpcErr, httpErr)
		}
	}
	server = newIdentity(t, "sluice")
	writeTLSFiles()
	testredis.WaitUntil(t, "the new certificate", func() bool {
		grpcErr, httpErr := connectAs(client.certificate)
		return grpcErr == nil && httpErr == nil
	})
}

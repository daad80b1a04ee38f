package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/testredis"
)

const takeCommand = "run fixed_window k , TAKE 100 60000"

func TestFormsOfAStandaloneAddress(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "s") //nolint:usetesting // a socket's path has to be short
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket := filepath.Join(dir, "r.sock")
	server := testredis.Start(t, "unixsocket "+socket, "user odd on >p@ss/w#rd ~* +@all")
	for i, url := range []string{
		server.Addr, " REDIS://" + server.Addr + "/0\r\n", "valkey://" + server.Addr + "?protocol=2",
		"redis://odd:p@ss%2Fw%23rd@" + server.Addr, "unix://" + socket, socket,
	} {
		scriptctl.Run(t, url, takeCommand).Expect(0, fmt.Sprintf("k 1 %d", 99-i))
	}
	scriptctl.Run(t, "", takeCommand+" --url", "").Expect(cli.ExitUsage, "--url is empty")
	scriptctl.Run(t, server.Addr+"/3", takeCommand).Expect(0, "k 1 99")
	scriptctl.Run(t, server.Addr+"?colour=red", takeCommand).Expect(cli.ExitUsage, "unexpected option: colour")
}

func TestTheEnvironmentNamesTheServer(t *testing.T) {
	t.Setenv("REDIS_URL", testredis.Start(t).URL())
	scriptctl.Run(t, "", "--connect-timeout 10s "+takeCommand).Expect(0, "k 1 99")
}

func TestPasswordsAreNeverPrinted(t *testing.T) {
	t.Parallel()
	addr := testredis.Start(t).Addr
	scriptctl.Run(t, "redis://sluice:hunter2@"+addr, "verify").Expect(cli.ExitRedis, "WRONGPASS").ExpectAbsent("hunter2")
	for _, url := range []string{
		"redis://u:hunter2%zz@" + addr, "redis://" + addr + "/hunter2@" + addr, "redis://" + addr + "#hunter2@" + addr,
		"redis://" + addr + "?hunter2@" + addr, "redis://u:hunter2", "unix://u:a/hunter2@/gone.sock", "http://u:hunter2@" + addr,
		"redis://" + addr + "?master_name=m&password=a&hunter2",
	} {
		scriptctl.Run(t, url, "verify").Expect(cli.ExitUsage, "Redis URL").ExpectAbsent("hunter2")
	}
	scriptctl.Run(t, "", "redis://u:hunter2@"+addr).Expect(cli.ExitUsage).ExpectAbsent("hunter2")
}

func TestAServerThatIsDownOrSilentIsStatus3(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	server.Pause()
	scriptctl.Run(t, server.URL(), "--connect-timeout 100ms verify").Expect(cli.ExitRedis, "no answer from Redis at "+server.Addr)
	server.Kill()
	for _, url := range []string{server.URL(), "redis+cluster://" + server.Addr, "redis+sentinel://" + server.Addr + "/m"} {
		if result := scriptctl.Run(t, url, takeCommand).Expect(cli.ExitRedis, server.Addr); strings.Count(result.Stderr, "scriptctl:") != 1 {
			t.Errorf("expected one message, got %q", result.Stderr)
		}
	}
}

func TestAMisplacedPasswordIsNeitherShownNorLookedUp(t *testing.T) {
	scriptctl.Run(t, "", "app:hunter2@127.0.0.1:1 load").Expect(cli.ExitUsage, "goes after --url").ExpectAbsent("hunter2")
	scriptctl.Run(t, "127.0.0.1:1", "load -ahunter2").Expect(cli.ExitUsage, "unknown shorthand flag").ExpectAbsent("hunter2")
	// The advice itself must come through the masking of passwords whole.
	scriptctl.Run(t, "127.0.0.1:1,password=hunter2,ssl=True", "load").Expect(cli.ExitUsage, "write redis://host:port[/db], with any user:password@ before the host").ExpectAbsent("hunter2")
}

func TestSentinelAddresses(t *testing.T) {
	t.Parallel()
	failover := testredis.StartFailover(t)
	sentinelAddress := failover.Sentinel.Addr
	scriptctl.Run(t, "redis+sentinel://sluice:test-password@"+sentinelAddress+"/"+testredis.MasterName, takeCommand).Expect(0, "k 1 99")
	scriptctl.Run(t, "redis://"+sentinelAddress+"?master_name="+testredis.MasterName, takeCommand).Expect(0, "k 1 98")
	scriptctl.Run(t, failover.Master.URL(), takeCommand).Expect(0, "k 1 97")
	scriptctl.Run(t, "redis+sentinel://"+sentinelAddress+","+sentinelAddress+"/"+testredis.MasterName+"/2", takeCommand).Expect(0, "k 1 99")
	scriptctl.Run(t, "redis+sentinel://"+sentinelAddress+"/"+testredis.MasterName, "load").Expect(0, "master all")
	scriptctl.Run(t, "redis+sentinel://sluice:wrong@"+sentinelAddress+"/"+testredis.MasterName, takeCommand).Expect(cli.ExitRedis, "WRONGPASS")
	scriptctl.Run(t, "redis+sentinel://"+sentinelAddress, takeCommand).Expect(cli.ExitUsage, "names the master")
	scriptctl.Run(t, sentinelAddress, takeCommand).Expect(cli.ExitUsage, "is a sentinel")
}

func TestTLSWithAPrivateAuthorityAndAClientCertificate(t *testing.T) {
	t.Parallel()
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	certificate, _ := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, _ := x509.MarshalPKCS8PrivateKey(private)
	file := filepath.Join(t.TempDir(), "identity.pem")
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	if err := os.WriteFile(file, text, 0o600); err != nil {
		t.Fatal(err)
	}
	server := testredis.Start(t, "tls-cert-file "+file, "tls-key-file "+file, "tls-ca-cert-file "+file, "tls-auth-clients yes")
	// The test servers leave the port above their own for TLS.
	plain, _ := net.ResolveTCPAddr("tcp", server.Addr)
	if err := server.Admin.ConfigSet(t.Context(), "tls-port", fmt.Sprint(plain.Port+1)).Err(); err != nil {
		t.Fatal(err)
	}
	addr := fmt.Sprintf("127.0.0.1:%d", plain.Port+1)
	scriptctl.Run(t, "rediss://"+addr+"?cacert="+file+"&cert="+file+"&key="+file, takeCommand).Expect(0)
	scriptctl.Run(t, "valkeys://"+addr+"?skip_verify=true&cert="+file, takeCommand).Expect(0)
	scriptctl.Run(t, "rediss://"+addr+"?cert="+file, takeCommand).Expect(cli.ExitRedis, "certificate")
	scriptctl.Run(t, "rediss://"+addr+"?cacert="+file+".gone", takeCommand).Expect(cli.ExitUsage, "cacert")
	scriptctl.Run(t, "redis://"+addr+"?cacert="+file, takeCommand).Expect(cli.ExitUsage, "rediss://")
}

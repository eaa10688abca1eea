// A tour of tallygrid on generated stubs alone. Failover and retries come from the service config.
//
//	tour [flags] HOST:PORT,HOST:PORT,... [a command to run before a batch is sent again]
//
// It takes TALLYGRID_CA, TALLYGRID_TOKEN_FILE and TALLYGRID_KEYSPACE from the environment.
package main

//go:generate -command stubs protoc --proto_path ../../../proto --go_out . --go-grpc_out . --go_opt module=tour --go-grpc_opt module=tour
//go:generate stubs --go_opt Mtallygrid/v1/grid.proto=tour/tallygridv1,Mtallygrid/v1/metering.proto=tour/tallygridv1 --go-grpc_opt Mtallygrid/v1/grid.proto=tour/tallygridv1,Mtallygrid/v1/metering.proto=tour/tallygridv1 tallygrid/v1/grid.proto tallygrid/v1/metering.proto

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	api "tour/tallygridv1"
)

const (
	goroutines      = 16
	readingsPerCall = 20_000
	messageBytes    = 72 << 20
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// What every call says besides its message.
type headers map[string]string

func (h headers) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return h, nil
}

func (h headers) RequireTransportSecurity() bool {
	return h["authorization"] != ""
}

func fromEnvironment() (transport grpc.DialOption, sent headers) {
	transport, sent = grpc.WithInsecure(), headers{}
	if ca := os.Getenv("TALLYGRID_CA"); ca != "" {
		transport = grpc.WithTransportCredentials(must(credentials.NewClientTLSFromFile(ca, "")))
	}
	if file := os.Getenv("TALLYGRID_TOKEN_FILE"); file != "" {
		sent["authorization"] = "Bearer " + strings.TrimSpace(string(must(os.ReadFile(file))))
	}
	if keyspace := os.Getenv("TALLYGRID_KEYSPACE"); keyspace != "" {
		sent["tallygrid-keyspace"] = keyspace
	}
	return transport, sent
}

func connect(addresses []string, serviceConfig string) *grpc.ClientConn {
	var state resolver.State
	for _, address := range addresses {
		host, _, err := net.SplitHostPort(address)
		// Each node's certificate is checked against that node's own name.
		state.Addresses = append(state.Addresses, resolver.Address{Addr: address, ServerName: must(host, err)})
	}
	nodes := manual.NewBuilderWithScheme("nodes")
	nodes.InitialState(state)
	transport, sent := fromEnvironment()
	return must(grpc.Dial("nodes:///tallygrid", grpc.WithResolvers(nodes), transport, grpc.WithPerRPCCredentials(sent),
		grpc.WithDefaultServiceConfig(serviceConfig),
		// gRPC takes no answer over 4 MiB, and retries no request over 256 KiB, unless told to.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(messageBytes), grpc.MaxRetryRPCBufferSize(messageBytes))))
}

// A session gives each batch the id that makes it safe to send again.
type session struct {
	id       uint64
	sequence atomic.Uint64
}

func (s *session) batch(increments ...*api.Increment) *api.CommitRequest {
	return &api.CommitRequest{Session: s.id, Sequence: s.sequence.Add(1), Increments: increments}
}

func commitOnce(ctx context.Context, grid api.GridServiceClient, ids *session, name string, between []string) {
	batch := ids.batch(&api.Increment{Key: name + "/from", Delta: -5}, &api.Increment{Key: name + "/to", Delta: 5})
	batch.Puts = []*api.Put{{Key: name + "/note", Value: []byte("rent")}}
	first := must(grid.Commit(ctx, batch))
	if len(between) > 0 {
		command := exec.Command(between[0], between[1:]...)
		command.Stderr = os.Stderr
		must(command.Output())
	}
	versions := "at one version"
	if must(grid.Commit(ctx, batch)).Version != first.Version {
		versions = "at two versions"
	}
	keys := &api.ReadRequest{Values: []string{name + "/note"}, Counters: []string{name + "/from", name + "/to"}}
	found := must(grid.Read(ctx, keys))
	// A total is decimal text, since it may not fit 64 bits: math/big's SetString reads it.
	fmt.Printf("sent twice: %s %s %s, %s\n", found.Counters[0].Total, found.Counters[1].Total, found.Values[0].Value, versions)
}

func commitMany(ctx context.Context, grid api.GridServiceClient, ids *session, name string, batches int) {
	started := time.Now()
	var running sync.WaitGroup
	for first := 0; first < goroutines; first++ {
		running.Add(1)
		go func(first int) {
			defer running.Done()
			for batch := first; batch < batches; batch += goroutines {
				must(grid.Commit(ctx, ids.batch(&api.Increment{Key: name + "/count", Delta: 1})))
			}
		}(first)
	}
	running.Wait()
	rate := float64(batches) / time.Since(started).Seconds()
	found := must(grid.Read(ctx, &api.ReadRequest{Counters: []string{name + "/count"}}))
	fmt.Printf("batches counted: %s (%.0f a second)\n", found.Counters[0].Total, rate)
}

// Each meter is read hourly for a day, and uses 0.1 an hour.
func totalReadings(ctx context.Context, metering api.MeteringServiceClient, name string, meters int) {
	dictionary := &api.ImportMetersRequest{Columns: []string{"district"}}
	for meter := 0; meter < meters; meter++ {
		dictionary.Rows = append(dictionary.Rows, &api.MeterRow{Meter: fmt.Sprint(name, "-", meter), Cells: []string{name}})
	}
	must(metering.ImportMeters(ctx, dictionary))

	midnight := time.Date(2024, 3, 5, 0, 0, 0, 0, time.UTC).Unix()
	started, stored := time.Now(), uint64(0)
	for first := 0; first < 25*meters; first += readingsPerCall {
		var ids strings.Builder
		columns := &api.ReadingColumns{Kind: api.ReadingKind_READING_KIND_REGISTER}
		for reading := first; reading < first+readingsPerCall && reading < 25*meters; reading++ {
			hour := int64(reading / meters)
			ids.WriteString(dictionary.Rows[reading%meters].Meter)
			ids.WriteByte('\n')
			columns.Times = append(columns.Times, midnight+hour*3600)
			columns.Millionths = append(columns.Millionths, hour*100_000)
		}
		columns.Meters = ids.String()
		stored += must(metering.Ingest(ctx, &api.IngestRequest{Columns: []*api.ReadingColumns{columns}})).Stored
	}
	fmt.Printf("readings stored: %d (%.0f a second)\n", stored, float64(stored)/time.Since(started).Seconds())

	must(metering.CatchUp(ctx, &api.CatchUpRequest{}))
	pages := must(metering.Rollup(ctx, &api.RollupRequest{Level: "district", Window: "month", Member: name}))
	for {
		page, err := pages.Recv()
		if err == io.EOF {
			return
		}
		for _, row := range must(page, err).Totals {
			fmt.Printf("total for %s: %s\n", row.Period, row.Total)
		}
	}
}

func main() {
	config := flag.String("service-config", "proto/service_config.json", "the gRPC service config")
	batches := flag.Int("batches", 100, "how many batches to count")
	meters := flag.Int("meters", 1001, "how many meters to read")
	flag.Parse()
	if flag.NArg() == 0 {
		log.Fatal("name the nodes: HOST:PORT,HOST:PORT,...")
	}
	connection := connect(strings.Split(flag.Arg(0), ","), string(must(os.ReadFile(*config))))
	defer connection.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()

	name := fmt.Sprint("go-", time.Now().UnixNano())
	grid := api.NewGridServiceClient(connection)
	ids := &session{id: must(grid.OpenSession(ctx, &api.OpenSessionRequest{})).Session}
	commitOnce(ctx, grid, ids, name, flag.Args()[1:])
	commitMany(ctx, grid, ids, name, *batches)
	totalReadings(ctx, api.NewMeteringServiceClient(connection), name, *meters)
}

import { once } from 'node:events';
import { connect, createServer } from 'node:net';

/** A loopback proxy that counts round trips: the times a client speaks after its server has. */
export async function startCountingProxy(serverUrl) {
  const { hostname: host, port } = new URL(serverUrl);
  const counts = { roundTrips: 0 };
  const proxy = createServer({ noDelay: true }, (client) => {
    const server = connect({ host, port: Number(port), noDelay: true });
    let isServersTurn = false;
    client.on('data', () => {
      if (!isServersTurn) counts.roundTrips++;
      isServersTurn = true;
    });
    server.on('data', () => (isServersTurn = false));
    client.on('error', () => server.destroy()).pipe(server);
    server.on('error', () => client.destroy()).pipe(client);
  });
  await once(proxy.listen(0, '127.0.0.1').unref(), 'listening');
  return { counts, port: proxy.address().port, close: () => proxy.close() };
}

import { once } from 'node:events';
import { createServer } from 'node:http';

/**
 * Creates payment intents on loopback, and treats keys as Stripe does: a key whose first call still
 * runs gets 409, and any other known key gets its first answer. `during()` holds a first call.
 */
export async function startStripeMock() {
  const answers = new Map();
  const mock = { charges: [], conflicts: 0, during: () => {} };

  async function answerTo(key, amount) {
    if (answers.get(key)) return answers.get(key);
    if (answers.has(key)) {
      mock.conflicts++;
      return [409, { error: { type: 'idempotency_error', code: 'idempotency_key_in_use' } }];
    }
    if (amount < 1)
      return [400, { error: { type: 'invalid_request_error', message: 'Too small' } }];
    answers.set(key, undefined);
    await mock.during();
    const intent = { id: `pi_${answers.size}`, amount };
    if (amount === 402) answers.set(key, [402, { error: { type: 'card_error', message: 'No' } }]);
    else answers.set(key, [200, mock.charges[mock.charges.push(intent) - 1]]);
    return answers.get(key);
  }

  const server = createServer(async (request, response) => {
    const form = new URLSearchParams(Buffer.concat(await request.toArray()).toString());
    const [status, body] = await answerTo(request.headers['idempotency-key'], +form.get('amount'));
    response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const { port } = server.address();
  return Object.assign(mock, {
    port,
    /** For `new Stripe(secret, config)`. */
    config: { host: '127.0.0.1', port, protocol: 'http', maxNetworkRetries: 0, telemetry: false },
    stop: () => (server.closeAllConnections(), once(server.close(), 'close')),
  });
}

import { randomBytes } from 'node:crypto';
import { post } from '../../apps/demo/src/api-client.js';
import { SampleProcess } from '../../apps/demo/src/sample-process.js';
import { countRows } from '../../apps/demo/src/scoreboard.js';
import { payment } from '../../apps/demo/src/tries.js';
import { issueApiKey } from '../../apps/payments/src/merchants/add-merchant.js';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { auditBalances, auditLooseEnds, brokenRules } from '../chaos/books.js';
import { WEBHOOK_SECRET } from '../chaos/fleet.js';
import { createDatabase } from '../support/database.js';

/** The sample as a real process on a fresh database, and a merchant who calls it. */
export async function openShop(env = {}, database?) {
  const { url, directUrl } = database ?? (await createDatabase());
  const apiKey = await issueApiKey(url, 'Test shop');
  const settings = {
    DATABASE_URL: url,
    PROCESSOR_WEBHOOK_SECRET: WEBHOOK_SECRET,
    PROCESSOR_LATENCY_MS: '10',
    RESUME_AFTER_MS: '3600000',
    ENCRYPTION_KEYS: randomBytes(32).toString('base64'),
    ...env,
  };
  const sample = await SampleProcess.start(settings);

  async function send(call) {
    const answer = await post(sample.origin, { apiKey, ...call });
    return { ...answer, body: answer.text && JSON.parse(answer.text) };
  }

  return {
    url,
    directUrl,
    env: settings,
    origin: sample.origin,
    send,
    pay: (key, changes?) => send(payment(key, changes)),
    async get(id, key = apiKey) {
      const headers = { Authorization: `Bearer ${key}` };
      return (await fetch(`${sample.origin}/payments/${id}`, { headers })).json();
    },
    async crashDuring(call, boundary) {
      await sample.dieDuring({ apiKey, ...call }, boundary);
      await sample.restart();
    },
    sql: (text, values?) => queryOnce(directUrl, text, values),
    count: (reference) => countRows(directUrl, reference),
    unfinished: async () => (await sample.unfinished()).map(({ key }) => key),
    brokenRules: async () =>
      brokenRules({
        ...(await auditLooseEnds(directUrl, sample)),
        ...(await auditBalances(directUrl)),
      }),
    close: () => sample.server.stop(),
  };
}

export function refund(paymentId, key, amount) {
  return { path: `/payments/${paymentId}/refunds`, key, body: { amount } };
}

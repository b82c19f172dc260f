import { MemoryStore, storeContract } from 'nestjs-idempotency-keys/testing';

describe('the memory store', () => {
  const store = new MemoryStore();
  const checks = storeContract({ store: () => store, rollsBack: false });
  for (const { name, run } of checks) test(name, run);
});

test('the contract fails a store whose instances share nothing', async () => {
  const checks = storeContract({ store: () => new MemoryStore(), rollsBack: false });
  const { run } = checks.find(({ name }) => /another instance/.test(name));
  await expect(run()).rejects.toThrow('instances should share');
});

const withClaim = (change) => async (request, claim) => {
  const result = await claim(request);
  return result.state === 'claimed' ? { ...result, claim: change(result.claim) } : result;
};

test.each([
  [
    'joins the parts of an id with a colon',
    (request, claim) => {
      const { id } = request;
      return claim({
        ...request,
        id: id && { clientId: 'all', key: `${id.clientId}:${id.key}` },
      });
    },
    /look alike/,
  ],
  ['never expires', (request, claim) => claim({ ...request, ttlMs: 1e9 }), /an expired key/],
  [
    'frees an abandoned key',
    withClaim((claim) => ({ ...claim, abandon: claim.release })),
    /an abandoned key/,
  ],
  [
    'stores bodies as text',
    withClaim((claim) => ({
      ...claim,
      commit: ({ fingerprint, answer }) =>
        claim.commit({ fingerprint, answer: { ...answer, body: Buffer.from(`${answer.body}`) } }),
    })),
    /byte for byte/,
  ],
])('the contract fails a store that %s', async (_, faultyClaim, rule) => {
  const store = new MemoryStore();
  const claim = store.claim.bind(store);
  store.claim = (request) => faultyClaim(request, claim);
  const checks = storeContract({ store: () => store, rollsBack: false });
  await expect(checks.find(({ name }) => rule.test(name)).run()).rejects.toMatchObject({
    code: 'ERR_ASSERTION',
  });
});

test('the contract fails a store whose forgetClient() takes the id for a prefix', async () => {
  const [store, clients] = [new MemoryStore(), new Set()];
  const [claim, forgetClient] = [store.claim.bind(store), store.forgetClient.bind(store)];
  store.claim = (request) => (clients.add(request.id.clientId), claim(request));
  store.forgetClient = async (prefix) => {
    const matching = [...clients].filter((client) => client.startsWith(prefix));
    return (await Promise.all(matching.map(forgetClient)))[0];
  };
  const checks = storeContract({ store: () => store, rollsBack: false });
  await expect(checks.find(({ name }) => /forgetClient/.test(name)).run()).rejects.toMatchObject({
    code: 'ERR_ASSERTION',
  });
});

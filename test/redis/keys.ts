const limits = { ttlMs: 60_000, timeoutMs: 60_000, patienceMs: 10_000 };
const answer = { status: 201, headers: {}, body: Buffer.from('done') };

export const claim = async (store, clientId, key) =>
  (await store.claim({ id: { clientId, key }, ...limits })).claim;

export const finish = async (store, clientId, key) =>
  (await claim(store, clientId, key)).commit({ fingerprint: Buffer.from('f'), answer });

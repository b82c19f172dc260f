/** The members of a BullMQ `Job` that name it. */
export interface QueueJob {
  id?: string;
  name: string;
  queueQualifiedName: string;
  timestamp: number;
}

/**
 * The first argument of `run()` for a BullMQ job. Ids repeat across queues and restart when a queue
 * is emptied, so the queue is the scope and the creation time is part of the key. The job's data is
 * left out, because `updateData()` may change it between attempts.
 */
export function jobKey(job: QueueJob): { consumer: string; key: string[]; payload: string } {
  const { id, name, queueQualifiedName, timestamp } = job;
  if (!id || !queueQualifiedName || !timestamp) throw new TypeError('jobKey() needs a BullMQ job.');
  return { consumer: queueQualifiedName, key: [id, String(timestamp)], payload: name };
}

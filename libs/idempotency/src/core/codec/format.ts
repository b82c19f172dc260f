/**
 * Part of the stored format. What JSON can hold is stored as JSON, and any other value as this mark
 * and a `Graph`. Format 2 takes the mark for a seal that it cannot open, and so asks for a retry.
 */
export const GRAPH_MARK = Buffer.from('3\x01');

export function isGraph(bytes: Buffer): boolean {
  return bytes[0] === GRAPH_MARK[0] && bytes[1] === GRAPH_MARK[1];
}

/** `[3]` stands for the fourth node, so objects may be shared or form cycles. */
export interface Graph {
  value: Slot;
  nodes: Node[];
}

export type Slot = string | number | boolean | null | [node: number];

/** A property that is hidden, as by `@Exclude()`, has only its name. */
export type Member = [name: string, value?: Slot];

export type Node =
  | ['undefined' | 'getter']
  | ['number' | 'bigint' | 'date' | 'bytes' | 'uint8array', string]
  | ['promise', Slot]
  | ['list' | 'set', Slot[]]
  | ['map', [Slot, Slot][]]
  | ['object', Member[], className?: string]
  | ['scalar', json: string, typeName: string];

import {
  Check,
  Column,
  DeleteDateColumn,
  Entity,
  ManyToOne,
  OneToMany,
  PrimaryColumn,
  PrimaryGeneratedColumn,
  VersionColumn,
} from 'typeorm';

@Entity('accounts')
@Check('balance >= 0')
export class Account {
  @PrimaryColumn('text') id: string;
  @Column('int', { default: 100 }) balance: number;
}

@Entity('orders')
export class Order {
  @PrimaryColumn('text') id: string;
  @VersionColumn({ type: 'int' }) version: number;
  @Column('text', { default: 'new' }) state: string;
  @DeleteDateColumn({ type: 'timestamptz' }) deletedAt: Date;
  @OneToMany(() => Line, (line) => line.order, { cascade: true }) lines: unknown[];
}

/** Stands for a transformer that validates or encrypts, and so can throw after the parent's insert. */
const knownProducts = {
  from: (product) => product,
  to(product) {
    if (product === 'unknown') throw new Error('unknown product');
    return product;
  },
};

@Entity('lines')
export class Line {
  @PrimaryGeneratedColumn() id: number;
  @Column('text', { transformer: knownProducts }) product: string;
  @ManyToOne(() => Order, (order) => order.lines, { onDelete: 'CASCADE' }) order: unknown;
}

export const orderOf = (id, ...products) => ({
  id,
  lines: products.map((product) => ({ product })),
});

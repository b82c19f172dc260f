import { Column, Entity, PrimaryGeneratedColumn } from 'typeorm';

@Entity('payments')
export class Payment {
  @PrimaryGeneratedColumn() id: number;
  @Column('int') amount: number;
  @Column('text') currency: string;
}
